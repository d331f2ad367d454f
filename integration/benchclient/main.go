// Command benchclient measures HTTPS requests on one kept connection, for BenchmarkIntercept. It sends $API_KEY as a bearer
// token, and prints each measurement on a line.
//
//	benchclient http1|http2 requests URL COUNT   the milliseconds that each request takes
//	benchclient http1|http2 download URL         the MiB/s of the response
//	benchclient http1|http2 upload URL MIB       the MiB/s of the request
//	benchclient http1|http2 events URL           the milliseconds since the time that each server-sent event has as its data
package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"
)

const mib = 1 << 20

type client struct {
	transport *http.Transport
	url       string
}

func main() {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(os.Args[1] == "http1")
	protocols.SetHTTP2(os.Args[1] == "http2")
	c := client{transport: &http.Transport{Protocols: protocols}, url: os.Args[3]}
	number, _ := strconv.Atoi(os.Args[len(os.Args)-1])

	measure := map[string]func(int) error{
		"requests": c.requests, "download": c.download, "upload": c.upload, "events": c.events,
	}[os.Args[2]]

	// The first request makes the connection, and is not measured.
	err := c.send(http.MethodOptions, nil, discard)
	if err == nil {
		err = measure(number)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func (c client) send(method string, body io.Reader, read func(io.Reader) error) error {
	request, err := http.NewRequestWithContext(context.Background(), method, c.url, body)
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+os.Getenv("API_KEY"))
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %s", response.Status)
	}
	return read(response.Body)
}

func discard(body io.Reader) error {
	_, err := io.Copy(io.Discard, body)
	return err
}

func printMillisecondsSince(began time.Time) {
	fmt.Println(time.Since(began).Seconds() * 1000)
}

func (c client) requests(count int) error {
	prompt := strings.Repeat("Say something short. ", 100)
	for range count {
		began := time.Now()
		if err := c.send(http.MethodPost, strings.NewReader(prompt), discard); err != nil {
			return err
		}
		printMillisecondsSince(began)
	}
	return nil
}

func (c client) download(int) error {
	began := time.Now()
	return c.send(http.MethodGet, nil, func(body io.Reader) error {
		size, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, body, make([]byte, 64<<10))
		fmt.Println(float64(size) / mib / time.Since(began).Seconds())
		return err
	})
}

func (c client) upload(mebibytes int) error {
	block := make([]byte, mib)
	_, _ = rand.Read(block)
	var parts []io.Reader
	for range mebibytes {
		parts = append(parts, bytes.NewReader(block))
	}

	began := time.Now()
	err := c.send(http.MethodPost, io.MultiReader(parts...), discard)
	fmt.Println(float64(mebibytes) / time.Since(began).Seconds())
	return err
}

func (c client) events(int) error {
	return c.send(http.MethodGet, nil, func(body io.Reader) error {
		lines := bufio.NewScanner(body)
		for lines.Scan() {
			if sent, err := strconv.ParseInt(strings.TrimPrefix(lines.Text(), "data: "), 10, 64); err == nil {
				printMillisecondsSince(time.Unix(0, sent))
			}
		}
		return lines.Err()
	})
}
