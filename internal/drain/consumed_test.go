package drain

import (
	"os"
	"testing"
	"time"
)

func TestWaitUntilReadEndsWithTheDataOrTheReader(t *testing.T) {
	clients := map[string]func(readEnd *os.File){
		"reads":  func(readEnd *os.File) { _, _ = readEnd.Read(make([]byte, 100)) },
		"leaves": func(readEnd *os.File) { _ = readEnd.Close() },
	}
	for name, client := range clients {
		t.Run("a client that "+name, func(t *testing.T) {
			readEnd, writeEnd := newPipe(t)
			write(t, writeEnd, "unread")
			timer := time.AfterFunc(20*time.Millisecond, func() { client(readEnd) })

			WaitUntilRead(writeEnd, time.Hour)
			if timer.Stop() {
				t.Error("it returned before the client had done anything")
			}
		})
	}
}

func TestWaitUntilReadGivesUpAndLeavesTheData(t *testing.T) {
	readEnd, writeEnd := newPipe(t)
	write(t, writeEnd, "unread")

	WaitUntilRead(writeEnd, time.Millisecond)
	_ = writeEnd.Close()
	expectAll(t, readEnd, "unread")
}
