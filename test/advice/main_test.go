// Package advice_test follows every piece of advice that explain and status give.
package advice_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

// row is one step of advice under one code.
type row struct {
	// step is a constant of diagnose/steps.go, or "" for a finding that only quotes or waits.
	step, code string
	// play brings the finding about. It returns explain's arguments, and what a user does who is told so.
	play func(b *bed) (target string, follow func())
	// able are the driver's capabilities beyond the usual.
	able testdriver.Capability
	// stays is for advice to leave things as they are.
	stays bool
	// alone gives it a control plane without kube-controller-manager.
	alone bool
}

func rows() []row {
	return slices.Concat(rowsOfClaims(), rowsOfPods(), rowsOfDrivers(), rowsOfDriverErrors(), rowsOfKeptVolumes(), rowsOfDeletions(),
		rowsOfFinalizers(), rowsOfResizes(), rowsOfSnapshots(), rowsOfHealth())
}

func TestFollowingAdviceEndsTheProblemAndLosesNoData(t *testing.T) {
	steps := readSource(t).steps
	for _, r := range rows() {
		t.Run(r.code+"/"+r.step, func(t *testing.T) {
			b, step := newBed(t, r), steps[r.step]
			target, follow := r.play(b)
			b.hear(target, r.code, step)
			follow()
			if len(b.commands) > 0 {
				t.Errorf("these commands were advised, and not run: %q", b.commands)
			}
			b.Eventually("the problem to end", func() error { return b.checkEnded(target, r, step) })
			for _, handle := range b.written {
				if holds := b.Driver.Holds(handle, thesis); holds == b.erases {
					t.Errorf("volume %s holds its data: %t", handle, holds)
				}
			}
			if b.erases && !step.isLastResort {
				t.Error("only a last resort may erase data")
			}
		})
	}
}

type finding struct{ Code, Verdict, Why, Fix string }

// explain returns no findings for an object that is gone.
func (b *bed) explain(target string) []finding {
	output, code := b.plugin(target + " -o json")
	if code == 1 && strings.Contains(output, "there is no ") {
		return nil
	}
	var report struct {
		Findings []finding
		Drivers  []struct{ Failing []finding }
	}
	if err := json.Unmarshal([]byte(output), &report); err != nil {
		b.T.Fatalf("%s: %v: %s", target, err, output)
	}
	for _, d := range report.Drivers {
		report.Findings = append(report.Findings, d.Failing...)
	}
	return report.Findings
}

// hear waits for the advice, and notes its commands, which must be printed whole.
func (b *bed) hear(target, code string, s step) {
	b.Eventually("the advice", func() error {
		all := b.explain(target)
		i := slices.IndexFunc(all, func(f finding) bool { return f.Code == code && s.pattern().MatchString(f.Fix) })
		if i < 0 {
			return fmt.Errorf("the findings are %+v", all)
		}
		if s.isLastResort && s.pattern().FindStringIndex(all[i].Fix)[0] == 0 {
			b.T.Errorf("a last resort comes first: %s", all[i].Fix)
		}
		b.fix, b.commands = all[i].Fix, commandsIn(s.pattern().FindString(all[i].Fix))
		return nil
	})
	if len(b.commands) == 0 || strings.HasPrefix(target, "status") {
		return
	}
	printed, _ := b.plugin(target)
	for _, command := range b.commands {
		if !strings.Contains(printed, " "+command+"\n") {
			b.T.Errorf("%q does not end a line of:\n%s", command, printed)
		}
	}
}

func commandsIn(text string) (commands []string) {
	for _, match := range regexp.MustCompile(`: (kubectl .*)`).FindAllStringSubmatch(text, -1) {
		commands = append(commands, match[1])
	}
	return commands
}

// checkEnded wants nothing to be awaited, and the advice to be given no more.
func (b *bed) checkEnded(target string, r row, s step) error {
	for _, f := range b.explain(target) {
		if f.Verdict != "OK" || !r.stays && f.Code == r.code && s.pattern().MatchString(f.Fix) {
			return fmt.Errorf("it still finds %+v", f)
		}
	}
	return nil
}

func TestEveryCodeAndEveryStepHasARow(t *testing.T) {
	source := readSource(t)
	codes, steps := map[string]bool{}, map[string]bool{}
	for _, r := range rows() {
		codes[r.code], steps[r.step] = true, true
	}
	delete(steps, "")
	expectSame(t, "codes", slices.Collect(maps.Keys(source.codes)), slices.Collect(maps.Keys(codes)))
	expectSame(t, "steps", slices.Collect(maps.Keys(source.steps)), slices.Collect(maps.Keys(steps)))
}

func TestAStepThatDestroysSaysSoFirst(t *testing.T) {
	warns := regexp.MustCompile(`^(This|Otherwise the deletion) (can destroy|destroys) `)
	isRisky := regexp.MustCompile(`(?i)delete (the |this )?(claim|pv|storage|configmap|lease|namespace|volumesnapshot|%s)|` +
		`to Delete|"Delete"|taint node|purge|--force|--replace|force-detach`)
	isExcused := regexp.MustCompile(`which has no volume|which erases nothing`)
	for name, s := range readSource(t).steps {
		if s.isLastResort != warns.MatchString(s.text) {
			t.Errorf("%s: a last resort, and nothing else, begins with what it destroys: %s", name, s.text)
		}
		for line := range strings.Lines(s.text) {
			if !s.isLastResort && isRisky.MatchString(line) && !isExcused.MatchString(line) {
				t.Errorf("%s must be a last resort, or say why it is harmless: %s", name, line)
			}
		}
	}
}
