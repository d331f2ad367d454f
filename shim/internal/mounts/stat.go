package mounts

import "golang.org/x/sys/unix"

// StatInside describes a path in the source, and follows no symlink on the way.
func (s *Source) StatInside(path string) (unix.Stat_t, error) {
	fd, stat, err := s.inside(path)
	if err != nil {
		return stat, err
	}
	return stat, unix.Close(fd)
}
