package agent

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// reseed makes this guest's random numbers its own. Clones of one snapshot would
// otherwise read the same ones, on a kernel that has no vmgenid.
func reseed(seed []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	_, err = random.Write(seed)
	// The kernel reseeds only once it counts enough entropy.
	fd := int(random.Fd())
	return errors.Join(err, unix.IoctlSetPointerInt(fd, unix.RNDADDTOENTCNT, 8*len(seed)), unix.IoctlSetInt(fd, unix.RNDRESEEDCRNG, 0))
}
