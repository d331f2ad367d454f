package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// flood makes many lookups or connections of one kind, each to another name or address where it can.
func flood(kind string, times int) error {
	lookUp := func(format string) func(int) error {
		return func(i int) error {
			_, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip4", fmt.Sprintf(format, i))
			return err
		}
	}
	fails := func(try func(int) error) func(int) error {
		return func(i int) error {
			err := try(i)
			if err == nil {
				return errors.New("it was not blocked")
			}
			return nil
		}
	}
	server, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip4", "echo.test.")
	if err != nil {
		return err
	}
	once := map[string]func(int) error{
		"allowed-names": lookUp("%d.wild.test."),
		"blocked-names": fails(lookUp("%d.other.test.")),
		"blocked-connections": fails(func(i int) error {
			return echo("tcp", fmt.Sprintf("10.%d.%d.%d:7", 100+i>>16, i>>8&255, i&255), greet)
		}),
		"relayed-connections": func(int) error { return echo("tcp", netip.AddrPortFrom(server[0], 7).String(), greet) },
	}[kind]
	return inParallel(times, once)
}

// knock tries to reach each target again and again, and ignores the outcome. The servers tell whether it got through.
func knock(targets []string) {
	for ; ; time.Sleep(time.Millisecond) {
		for _, target := range targets {
			for _, network := range []string{"tcp", "udp"} {
				conn, err := net.DialTimeout(network, target, 100*time.Millisecond) //nolint:gosec // That is its job.
				if err == nil {
					_ = greet(conn)
					_ = conn.Close()
				}
			}
		}
	}
}

// inParallel calls do for 1 to times, from a few goroutines. Each goroutine stops at its first error.
func inParallel(times int, do func(i int) error) error {
	var next atomic.Int64
	var workers sync.WaitGroup
	errs := make([]error, 16)
	for w := range errs {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= times && errs[w] == nil; i = int(next.Add(1)) {
				errs[w] = do(i)
			}
		})
	}
	workers.Wait()
	return errors.Join(errs...)
}
