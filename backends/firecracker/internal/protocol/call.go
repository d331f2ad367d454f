package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// Method is the name of one of the agent's ttrpc methods, with the types of its request and response.
type Method[Request, Response any] string

// Call calls the method. A hostile guest cannot make it allocate much: ttrpc limits a reply to 4 MiB, and no response
// type decodes to more than the size of its JSON.
func (m Method[Request, Response]) Call(ctx context.Context, client *ttrpc.Client, request Request) (Response, error) {
	var response Response
	body, err := json.Marshal(request)
	if err != nil {
		return response, err
	}

	var reply wrapperspb.BytesValue
	if err := client.Call(ctx, Service, string(m), wrapperspb.Bytes(body), &reply); err != nil {
		return response, guestError(err)
	}
	err = json.Unmarshal(reply.GetValue(), &response)
	return response, err
}

// Register adds the agent's handler for the method to methods.
func (m Method[Request, Response]) Register(
	methods map[string]ttrpc.Method, handle func(context.Context, Request) (Response, error),
) {
	methods[string(m)] = func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var body wrapperspb.BytesValue
		if err := unmarshal(&body); err != nil {
			return nil, err
		}
		var request Request
		if err := json.Unmarshal(body.GetValue(), &request); err != nil {
			return nil, err
		}

		response, err := handle(ctx, request)
		if errors.Is(err, os.ErrProcessDone) {
			return nil, status.Error(codes.NotFound, err.Error())
		}
		if err != nil {
			return nil, status.Error(codes.Unknown, err.Error())
		}
		reply, err := json.Marshal(response)
		return wrapperspb.Bytes(reply), err
	}
}

// ErrNoAnswer is the error of a call that ended without a reply from the agent.
var ErrNoAnswer = errors.New("the guest did not answer")

// guestError converts the error of a call. It keeps the guest's message, sanitized. It does not keep the guest's gRPC
// status code, because containerd and its clients act on that code.
func guestError(err error) error {
	reply, replied := status.FromError(err)
	switch {
	case !replied:
		return fmt.Errorf("%w: %w", ErrNoAnswer, err)
	case reply.Code() == codes.NotFound:
		return os.ErrProcessDone
	}
	return errors.New(Sanitize(reply.Message()))
}

// Sanitize returns the end of a guest's text as one line of printable ASCII, which is safe to log.
func Sanitize(text string) string {
	const maxLength = 500
	tail := text[max(0, len(text)-maxLength):]
	words := strings.FieldsFunc(tail, func(r rune) bool { return r <= ' ' || r > '~' })
	return strings.Join(words, " ")
}
