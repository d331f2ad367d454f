package task

import (
	"context"

	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
)

// Register serves s as versions 2 and 3 of the task API, whose messages have the same protobuf encoding.
func (s *Service) Register(server *ttrpc.Server) {
	methods := map[string]ttrpc.Method{
		"Checkpoint": method(s.Checkpoint),
		"CloseIO":    method(s.CloseIO),
		"Connect":    method(s.Connect),
		"Create":     method(s.Create),
		"Delete":     method(s.Delete),
		"Exec":       method(s.Exec),
		"Kill":       method(s.Kill),
		"Pause":      method(s.Pause),
		"Pids":       method(s.Pids),
		"ResizePty":  method(s.ResizePty),
		"Resume":     method(s.Resume),
		"Shutdown":   method(s.Shutdown),
		"Start":      method(s.Start),
		"State":      method(s.State),
		"Stats":      method(s.Stats),
		"Update":     method(s.Update),
		"Wait":       method(s.Wait),
	}
	for _, name := range []string{"containerd.task.v2.Task", "containerd.task.v3.Task"} {
		server.RegisterService(name, &ttrpc.ServiceDesc{Methods: methods})
	}
}

// method adapts a handler to ttrpc, and translates its errdefs errors to gRPC status codes.
func method[Request, Response any](call func(context.Context, *Request) (*Response, error)) ttrpc.Method {
	return func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var request Request
		if err := unmarshal(&request); err != nil {
			return nil, err
		}
		response, err := call(ctx, &request)
		if err != nil {
			log.G(ctx).WithError(err).Debugf("%T failed", &request)
			return nil, errgrpc.ToGRPC(err)
		}
		return response, nil
	}
}
