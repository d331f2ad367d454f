package gvisor

import (
	"strings"

	"golang.org/x/sys/unix"
)

// openFile is a file that the workload opened for writing.
type openFile struct {
	// name is the absolute path as the workload wrote it, and resolved is the path that was reported for it.
	name, resolved string
}

// truncatePath bounds the memory of a path that is kept.
func truncatePath(path string) string {
	return strings.Clone(path[:min(len(path), unix.PathMax)])
}

// openFiles tracks the descriptors that are open for writing, so that each can be matched with its close.
type openFiles struct {
	byProcess map[processID]map[int64]openFile
	count     int
}

// add records a descriptor, which must not be recorded already.
func (o *openFiles) add(process processID, fd int64, file openFile) {
	if o.count >= maxTracked {
		// Most of the entries belong to processes that exited without closing their files.
		clear(o.byProcess)
		o.count = 0
	}
	if o.byProcess[process] == nil {
		o.byProcess[process] = map[int64]openFile{}
	}
	o.byProcess[process][fd] = file
	o.count++
}

// remove forgets a descriptor, and returns its file if it was recorded.
func (o *openFiles) remove(process processID, fd int64) (openFile, bool) {
	files := o.byProcess[process]
	file, found := files[fd]
	if !found {
		return openFile{}, false
	}

	delete(files, fd)
	o.count--
	if len(files) == 0 {
		delete(o.byProcess, process)
	}
	return file, true
}

// removeAll forgets every descriptor of a process.
func (o *openFiles) removeAll(process processID) {
	o.count -= len(o.byProcess[process])
	delete(o.byProcess, process)
}
