// Command tool is the WASI module that the tests run. Its arguments are a list of
// VERB=ARGUMENT, and it prints a line for each.
package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"time"
)

var kept [][]byte

func main() {
	for _, step := range os.Args[1:] {
		verb, argument, _ := strings.Cut(step, "=")
		text, err := do(verb, argument)
		if err != nil {
			text = "failed"
		}
		fmt.Println(text)
	}
}

func do(verb, argument string) (string, error) {
	number, _ := strconv.Atoi(argument)
	switch verb {
	case "env":
		return os.Getenv(argument), nil
	case "stdin":
		data, err := io.ReadAll(os.Stdin)
		return string(data), err
	case "read":
		data, err := os.ReadFile(argument)
		return string(data), err
	case "write":
		return "written", os.WriteFile(argument, []byte("by the module"), 0o600)
	case "link":
		target, name, _ := strings.Cut(argument, ",")
		return "linked", os.Symlink(target, name)
	case "rename":
		from, to, _ := strings.Cut(argument, ",")
		return "renamed", os.Rename(from, to)
	case "await":
		fmt.Println("ready")
		_, err := os.Stdin.Read(make([]byte, 1))
		return "resumed", err
	case "dial":
		_, err := new(net.Dialer).DialContext(context.Background(), "tcp", argument)
		return "connected", err
	case "take":
		for range number {
			kept = append(kept, []byte(strings.Repeat("x", 1<<20)))
		}
	case "spin":
		fmt.Println("ready")
		for { //nolint:staticcheck,revive // A signal must end a module that never yields.
		}
	case "idle":
		fmt.Println("ready")
		time.Sleep(24 * time.Hour)
	case "exit":
		os.Exit(number)
	}
	return verb, nil
}
