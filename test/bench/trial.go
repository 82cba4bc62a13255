package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// trial is one contender's run. Its sums cover all of the contender's processes, start-up included.
type trial struct {
	*bench
	result run
	// ctx ends if one of the processes does.
	ctx      context.Context
	fail     context.CancelCauseFunc
	sidecars []*harness.Sidecar
	user     string
	// auditStart and callsBefore mark where its share of the audit log and of the ledger begins.
	auditStart  int64
	callsBefore int
	endProfile  func()
}

func (b *bench) try(contender string, repeat int) run {
	s := b.s
	account := s.Account(b.rights())
	t := &trial{
		bench:      b,
		user:       s.User(account),
		result:     run{Scenario: b.name, Contender: contender, Repeat: repeat + 1},
		endProfile: func() {},
	}
	ctx, cancel := context.WithTimeout(s.T.Context(), s.Timeout+b.idle+2*b.rest)
	defer cancel()
	t.ctx, t.fail = context.WithCancelCause(ctx)

	for _, options := range b.processes(contender) {
		options.Account, options.Args = account, append(options.Args, fmt.Sprint("--leader-election=", b.election))
		t.sidecars = append(t.sidecars, s.NewSidecar(options))
	}
	t.markAudit()
	t.callsBefore = s.Driver.Count(testdriver.Changing()...)
	b.scenario.run(t)
	b.forget()
	return t.result
}

func (b *bench) processes(contender string) (processes []harness.SidecarOptions) {
	if contender == outrigger {
		args := strings.Fields(b.args)
		if b.usesChart() {
			args = append(args, b.chartArgs()...)
		} else if b.scenario.usesAllRoles() {
			args = append(args, "--controllers=all")
		}
		if b.scenario.usesFeatures() {
			args = append(args, auditFlag)
		}
		if b.profiles != "" {
			args = append(args, "--enable-pprof")
		}
		return []harness.SidecarOptions{{Args: args}}
	}
	for _, peer := range b.scenario.upstreamSidecars() {
		options := harness.SidecarOptions{Peer: peer}
		if contender == upstreamTuned {
			options.Args = tunedFlags(peer)
		}
		processes = append(processes, options)
	}
	return processes
}

func (t *trial) launch() {
	for _, sidecar := range t.sidecars {
		process := sidecar.Launch().Process()
		go func() {
			<-process.Done()
			log := process.Log()
			t.fail(fmt.Errorf("%s ended:\n%s", t.result.Contender, log[max(len(log)-2000, 0):]))
		}()
	}
	if t.profiles != "" && t.result.Contender == outrigger {
		t.profile()
	}
}

// profile saves CPU profiles of 2 s each, since the run's length is unknown; pprof adds them up.
func (t *trial) profile() {
	t.s.Must(os.MkdirAll(t.profiles, 0o755))
	save := func(name, path string) {
		status, body := t.sidecars[0].Get("/debug/pprof/" + path)
		err := fmt.Errorf("HTTP status %d: %s", status, body)
		if status == http.StatusOK {
			err = os.WriteFile(filepath.Join(t.profiles, fmt.Sprintf("%s-%d-%s.prof", t.name, t.result.Repeat, name)), []byte(body), 0o644)
		}
		if err != nil {
			t.fail(fmt.Errorf("save a profile: %w", err))
		}
	}
	t.sidecars[0].WaitStatus("/healthz", http.StatusOK)
	ctx, cancel := context.WithCancel(t.ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := 0; ctx.Err() == nil; i++ {
			save(fmt.Sprintf("cpu-%03d", i), "profile?seconds=2")
		}
		save("heap", "heap?gc=1")
	}()
	t.endProfile = func() { cancel(); <-done }
}

func (t *trial) wait(d time.Duration) {
	select {
	case <-time.After(d):
	case <-t.ctx.Done():
		t.s.Must(context.Cause(t.ctx))
	}
}

func (t *trial) record(name string, value float64) {
	t.result.Measures = append(t.result.Measures, measured{name, value})
}

// memoryMiB sums a field of /proc/PID/status. The peak in a child's rusage would include its parent's.
func (t *trial) memoryMiB(field string) (sum float64) {
	for _, sidecar := range t.sidecars {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", sidecar.Process().PID()))
		t.s.Must(err)
		_, rest, _ := strings.Cut(string(status), field+":")
		var kib float64
		_, err = fmt.Sscan(rest, &kib)
		t.s.Must(err)
		sum += kib / 1024
	}
	return sum
}

// stop records the peak memory, ends the processes and returns the CPU time that they used.
func (t *trial) stop() (cpu time.Duration) {
	t.record("peak memory (MiB)", t.memoryMiB("VmHWM"))
	t.endProfile()
	t.s.Must(context.Cause(t.ctx))
	for _, sidecar := range t.sidecars {
		sidecar.Kill()
		state, err := sidecar.Process().Wait(time.Minute)
		t.s.Must(err)
		cpu += state.UserTime() + state.SystemTime()
	}
	return cpu
}

func (t *trial) markAudit() {
	info, err := os.Stat(t.s.Cluster.AuditLog)
	if !os.IsNotExist(err) {
		t.s.Must(err)
		t.auditStart = info.Size()
	}
}

// requests counts the contender's API requests since markAudit, and keeps them by verb and resource.
func (t *trial) requests() (other, leases float64) {
	log, err := os.Open(t.s.Cluster.AuditLog)
	t.s.Must(err)
	defer log.Close()
	_, err = log.Seek(t.auditStart, io.SeekStart)
	t.s.Must(err)
	t.result.Requests = map[string]int{}
	for reader := bufio.NewReader(log); ; {
		line, err := reader.ReadBytes('\n')
		if err == io.EOF {
			return other, leases
		}
		t.s.Must(err)
		var event struct {
			Stage, Verb string
			User        struct{ Username string }
			ObjectRef   struct{ Resource, Subresource string }
		}
		t.s.Must(json.Unmarshal(line, &event))
		// A watch is logged twice.
		if event.User.Username != t.user || event.Verb == "watch" && event.Stage != "ResponseStarted" {
			continue
		}
		t.result.Requests[strings.TrimRight(event.Verb+" "+event.ObjectRef.Resource+"/"+event.ObjectRef.Subresource, "/ ")]++
		if event.ObjectRef.Resource == "leases" {
			leases++
		} else {
			other++
		}
	}
}
