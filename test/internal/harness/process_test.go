package harness

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestAKilledParentLeavesNoProcessAndNoDirectory(t *testing.T) {
	s := &Scenario{T: t, Timeout: time.Minute}
	if os.Getenv("HARNESS_TEST_PARENT") != "" {
		dir, remove, err := tempDir()
		s.Must(err)
		defer remove()
		child, err := StartProcess(exec.Command("sleep", "600"), filepath.Join(dir, "log"))
		s.Must(err)
		fmt.Println(dir, child.PID())
		<-child.done
		return
	}

	parent := exec.Command(os.Args[0], "-test.run="+t.Name())
	parent.Env = append(os.Environ(), "HARNESS_TEST_PARENT=1")
	out, err := parent.StdoutPipe()
	s.Must(err)
	s.Must(parent.Start())
	var dir, pid string
	_, err = fmt.Fscan(bufio.NewReader(out), &dir, &pid)
	s.Must(err)
	// A zombie has no command line.
	childRuns := func() bool {
		command, _ := os.ReadFile("/proc/" + pid + "/cmdline")
		return strings.HasPrefix(string(command), "sleep")
	}
	s.Until("the child to run", childRuns)
	s.Must(parent.Process.Kill())
	_ = parent.Wait()

	s.Until("the child and the directory to go", func() bool {
		_, err := os.Stat(dir)
		return os.IsNotExist(err) && !childRuns()
	})
}
