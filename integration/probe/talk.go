package main

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"time"
)

// expectTimeout is long, since a test may act while the probe waits.
const expectTimeout = time.Minute

// talk connects, and then takes these steps in order. A TEXT may have Go's escapes, such as \r.
//
//	send=TEXT       writes it
//	expect=TEXT     reads until it has come
//	print=TEXT      prints it
//	sleep=DURATION  does nothing for that long
//	await=FILE      waits until the file exists
func talk(network, target string, steps []string) error {
	// With keep-alive probes, an idle connection would not be idle.
	dialer := net.Dialer{Timeout: timeout, KeepAlive: -1}
	conn, err := dialer.Dial(network, target)
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, step := range steps {
		if err := takeStep(conn, step); err != nil {
			fmt.Fprint(os.Stderr, step, ": ")
			return err
		}
	}
	return nil
}

func takeStep(conn net.Conn, step string) error {
	verb, escaped, _ := strings.Cut(step, "=")
	text, err := strconv.Unquote(`"` + escaped + `"`)
	if err != nil {
		panic(err) // An error would look like a blocked connection.
	}
	switch verb {
	case "send":
		_, err = io.WriteString(conn, text)
	case "expect":
		err = expect(conn, text)
	case "print":
		fmt.Println(text)
	case "sleep":
		pause, err := time.ParseDuration(text)
		if err != nil {
			panic(err)
		}
		time.Sleep(pause)
	case "await":
		awaitFile(text)
	default:
		panic("there is no step " + verb)
	}
	return err
}

func expect(conn net.Conn, text string) error {
	if err := conn.SetReadDeadline(time.Now().Add(expectTimeout)); err != nil {
		return err
	}
	var got []byte
	chunk := make([]byte, 1500)
	for !bytes.Contains(got, []byte(text)) {
		n, err := conn.Read(chunk)
		if err != nil {
			return err
		}
		got = append(got, chunk[:n]...)
	}
	return nil
}

func awaitFile(path string) {
	for {
		if _, err := os.Stat(path); err == nil {
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
}
