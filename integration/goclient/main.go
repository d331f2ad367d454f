// Command goclient uses Go's usual client libraries, and prints what the server said. It exits with 1 after an error.
// It is separate from the probe, which many tests run and which would start more slowly with these libraries.
//
//	goclient http URL...        gets each page, and reuses connections
//	goclient h2c URL HOST...    gets a page over one cleartext HTTP/2 connection, once for each :authority
//	goclient websocket URL      sends a message to an echo server
//	goclient grpc|grpcs TARGET  calls the health service without or with TLS, once unary and once streaming
//	goclient dns SERVER NAME    prints the response code and any Extended DNS Error
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
)

const timeout = time.Minute

func main() {
	time.AfterFunc(timeout, func() {
		fmt.Fprintln(os.Stderr, "timed out")
		os.Exit(28) // As curl and the probe do.
	})
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(kind string, args []string) error {
	switch kind {
	case "http":
		return getEach(args)
	case "h2c":
		return getOverH2C(args[0], args[1:])
	case "websocket":
		return echoOverWebSocket(args[0])
	case "grpc":
		return checkHealth(args[0], insecure.NewCredentials())
	case "grpcs":
		return checkHealth(args[0], credentials.NewTLS(nil))
	case "dns":
		return query(args[0], args[1])
	}
	panic("there is no client " + kind)
}

func getEach(urls []string) error {
	for _, url := range urls {
		if err := get(http.DefaultClient, url, ""); err != nil {
			return err
		}
	}
	return nil
}

func getOverH2C(url string, hosts []string) error {
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	for _, host := range hosts {
		if err := get(&http.Client{Transport: transport}, url, host); err != nil {
			return err
		}
	}
	return nil
}

// get prints a page. If host is not empty, the request names it in place of the URL's.
func get(client *http.Client, url, host string) error {
	request, err := http.NewRequest(http.MethodGet, url, nil) //nolint:gosec // Reaching what it is told to is its job.
	if err != nil {
		return err
	}
	request.Host = host
	response, err := client.Do(request) //nolint:gosec // Reaching what it is told to is its job.
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	fmt.Print(response.Proto, " ")
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}

func echoOverWebSocket(url string) error {
	conn, err := websocket.Dial(url, "", "http://site.test/")
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := websocket.Message.Send(conn, "echoed"); err != nil {
		return err
	}
	var reply string
	if err := websocket.Message.Receive(conn, &reply); err != nil {
		return err
	}
	fmt.Println(reply)
	return nil
}

func checkHealth(target string, security credentials.TransportCredentials) error {
	conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(security))
	if err != nil {
		return err
	}
	defer conn.Close()
	client := health.NewHealthClient(conn)

	checked, err := client.Check(context.Background(), &health.HealthCheckRequest{})
	if err != nil {
		return err
	}
	stream, err := client.Watch(context.Background(), &health.HealthCheckRequest{})
	if err != nil {
		return err
	}
	watched, err := stream.Recv()
	if err != nil {
		return err
	}
	fmt.Println(checked.GetStatus(), watched.GetStatus())
	return nil
}

func query(server, name string) error {
	question := new(dns.Msg).SetQuestion(dns.Fqdn(name), dns.TypeA).SetEdns0(1232, false)
	client := dns.Client{Timeout: timeout}
	reply, _, err := client.Exchange(question, net.JoinHostPort(server, "53"))
	if err != nil {
		return err
	}
	fmt.Println(dns.RcodeToString[reply.Rcode])
	if edns := reply.IsEdns0(); edns != nil {
		for _, option := range edns.Option {
			if extended, ok := option.(*dns.EDNS0_EDE); ok {
				fmt.Printf("%s: %s\n", dns.ExtendedErrorCodeToString[extended.InfoCode], extended.ExtraText)
			}
		}
	}
	return nil
}
