package reader

import (
	"context"
	"errors"
	"io"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	contentapi "github.com/containerd/containerd/api/services/content/v1"
	imagesapi "github.com/containerd/containerd/api/services/images/v1"
	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// store is what this package asks of one namespace of containerd. Its errors are those of package errdefs.
type store interface {
	container(ctx context.Context, id string) (*containersapi.Container, error)
	imageTarget(ctx context.Context, name string) (ocispec.Descriptor, error)
	snapshotParent(ctx context.Context, snapshotter, key string) (string, error)
	statBlob(ctx context.Context, blob digest.Digest) error
	// readBlob passes a blob to write, a chunk at a time, and stops at write's first error.
	readBlob(ctx context.Context, blob digest.Digest, write func([]byte) error) error
}

// containerd is the real store. It calls methods by name, because the build tag no_grpc leaves out the generated clients.
type containerd struct {
	conn      *grpc.ClientConn
	namespace string
}

const servicePrefix = "/containerd.services."

func (c *containerd) inNamespace(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, namespaces.GRPCHeader, c.namespace)
}

func (c *containerd) call(ctx context.Context, method string, request, response proto.Message) error {
	return errgrpc.ToNative(c.conn.Invoke(c.inNamespace(ctx), servicePrefix+method, request, response))
}

func (c *containerd) container(ctx context.Context, id string) (*containersapi.Container, error) {
	var response containersapi.GetContainerResponse
	err := c.call(ctx, "containers.v1.Containers/Get", &containersapi.GetContainerRequest{ID: id}, &response)
	return response.GetContainer(), err
}

func (c *containerd) imageTarget(ctx context.Context, name string) (ocispec.Descriptor, error) {
	var response imagesapi.GetImageResponse
	err := c.call(ctx, "images.v1.Images/Get", &imagesapi.GetImageRequest{Name: name}, &response)
	target := response.GetImage().GetTarget()
	return ocispec.Descriptor{
		MediaType: target.GetMediaType(),
		Digest:    digest.Digest(target.GetDigest()),
		Size:      target.GetSize(),
	}, err
}

func (c *containerd) snapshotParent(ctx context.Context, snapshotter, key string) (string, error) {
	var response snapshotsapi.StatSnapshotResponse
	request := &snapshotsapi.StatSnapshotRequest{Snapshotter: snapshotter, Key: key}
	err := c.call(ctx, "snapshots.v1.Snapshots/Stat", request, &response)
	return response.GetInfo().GetParent(), err
}

func (c *containerd) statBlob(ctx context.Context, blob digest.Digest) error {
	return c.call(ctx, "content.v1.Content/Info", &contentapi.InfoRequest{Digest: blob.String()}, &contentapi.InfoResponse{})
}

func (c *containerd) readBlob(ctx context.Context, blob digest.Digest, write func([]byte) error) error {
	ctx, cancel := context.WithCancel(c.inNamespace(ctx))
	defer cancel()

	stream, err := c.conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, servicePrefix+"content.v1.Content/Read")
	if err != nil {
		return errgrpc.ToNative(err)
	}
	if err := stream.SendMsg(&contentapi.ReadContentRequest{Digest: blob.String()}); err != nil {
		return errgrpc.ToNative(err)
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	for {
		var chunk contentapi.ReadContentResponse
		err := stream.RecvMsg(&chunk)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return errgrpc.ToNative(err)
		}
		if err := write(chunk.GetData()); err != nil {
			return err
		}
	}
}
