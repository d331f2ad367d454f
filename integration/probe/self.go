package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// show prints the effective user ID, or whether CAP_NET_BIND_SERVICE is in effect. busybox cannot show what a setuid
// bit gave it, because it drops that first.
func show(what string) error {
	if what == "euid" {
		fmt.Println(os.Geteuid())
		return nil
	}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return err
	}
	fmt.Println(sets[0].Effective&(1<<unix.CAP_NET_BIND_SERVICE) != 0)
	return nil
}

// startThreads starts that many threads, and prints the count after each. Go aborts if the kernel refuses one.
func startThreads(number string) error {
	total, err := strconv.Atoi(number)
	if err != nil {
		return err
	}
	started := make(chan struct{})
	for i := range total {
		go func() {
			runtime.LockOSThread()
			started <- struct{}{}
			select {}
		}()
		<-started
		fmt.Println(i + 1)
	}
	return nil
}
