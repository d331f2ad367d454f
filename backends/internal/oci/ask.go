package oci

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// AskOnce returns what ask finds out by running program, such as its version. That costs a process, so the answer is
// cached in cacheDir under the question's name and the file's device, inode and ctime.
func AskOnce(program, cacheDir, question string, ask func() (string, error)) (string, error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(program, &stat); err != nil {
		return "", err
	}
	// The answer is stored as a symlink's target, because that is written and read atomically.
	cache := filepath.Join(cacheDir, fmt.Sprintf(".%s-%d-%d-%d", question, stat.Dev, stat.Ino, stat.Ctim.Nano()))
	if answer, err := os.Readlink(cache); err == nil {
		return answer, nil
	}

	answer, err := ask()
	if err != nil {
		return "", err
	}

	// A wrapper script's answer is not cached, because the program that it runs can change while the script does not.
	if IsELF(program) {
		// If either step fails, the next shim runs the binary again.
		_ = os.MkdirAll(cacheDir, 0o711)
		_ = os.Symlink(answer, cache)
	}
	return answer, nil
}

// IsELF reports whether program is a binary, as opposed to a wrapper script.
func IsELF(program string) bool {
	const elfMagic = "\x7fELF"

	file, err := os.Open(program)
	if err != nil {
		return false
	}
	defer file.Close()

	magic := make([]byte, len(elfMagic))
	_, err = file.ReadAt(magic, 0)
	return err == nil && string(magic) == elfMagic
}
