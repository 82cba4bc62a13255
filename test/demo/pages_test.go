package main

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/markdown"
)

// These tests type the commands of a page into a shell on the cluster of `make cluster`, and compare what they print with the page.

func TestGettingStartedWorksAsWritten(t *testing.T) {
	followPage(t, "docs/getting-started.md", func(r *reader, block markdown.Block) {
		if block.Text != "make cluster\n" { // which is what followPage has done
			r.typeIn(block)
		}
	})
}

func TestTheUndeletePageWorksAsWritten(t *testing.T) {
	section := ""
	followPage(t, "docs/undelete.md", func(r *reader, block markdown.Block) {
		if block.Anchor != section {
			section = block.Anchor
			r.story(section, "before")
		}
		r.typeIn(block)
		r.story(section, "after")
	})
}

// reader is a user with a terminal.
type reader struct {
	*demo
	// exports are the lines that `make cluster` tells them to paste.
	exports string
}

func followPage(t *testing.T, name string, follow func(*reader, markdown.Block)) {
	t.Parallel()
	page, err := markdown.Read("../../" + name)
	if err != nil || len(page.Blocks) == 0 {
		t.Fatalf("%s has no commands: %v", name, err)
	}
	if inline := regexp.MustCompile(`kubectl \w+`).FindString(page.Prose); inline != "" {
		t.Errorf("%q stands outside a block, where it is not run", inline)
	}
	var printed bytes.Buffer
	err = harness.RunAlone(t.Context(), harness.Options{}, func(t harness.T, c *harness.Cluster) {
		r := &reader{demo: setUp(t, c, &printed)}
		r.handOver()
		r.exports = strings.Join(regexp.MustCompile(`export \w+=\S+`).FindAllString(printed.String(), -1), "\n")
		for _, block := range page.Blocks {
			follow(r, block)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
}

func (r *reader) shell(script string) (string, error) {
	bash := r.Command("kubectl") // for its environment and its folder
	bash.Path, bash.Args = "/bin/bash", []string{"bash", "-ec", r.exports + "\n" + script}
	bash.Env = append(bash.Env, "KUBECONFIG="+os.DevNull, "NOTES="+r.Dir, "VOLUMES="+r.Driver.Path(""))
	output, err := bash.CombinedOutput()
	return string(output), err
}

// story runs the shell function that brings about a section's accident, or the one that checks what has become of the data.
func (r *reader) story(section, part string) {
	script := fmt.Sprintf(". test/demo/testdata/undelete.sh; %s-%s", part, section)
	if output, err := r.shell(script); err != nil {
		r.T.Fatalf("%s: %v\n%s", script, err, output)
	}
}

// step is a command, and the lines that the page shows of its output.
type step struct {
	command string
	shown   []string
}

// stepsOf reads a block of the language sh, which has only commands, or console, where each starts with "$ ".
func stepsOf(block markdown.Block) (steps []step) {
	if block.Language != "console" {
		return []step{{command: block.Text}}
	}
	for line := range strings.Lines(block.Text) {
		if command, isCommand := strings.CutPrefix(line, "$ "); isCommand {
			steps = append(steps, step{command: command})
		} else {
			steps[len(steps)-1].shown = append(steps[len(steps)-1].shown, line)
		}
	}
	return steps
}

// onlyLooks matches the commands that a user repeats until the cluster has caught up. They may exit with a verdict.
var onlyLooks = regexp.MustCompile(`^kubectl (get|describe|outrigger (explain|status|trash list)) `)

func (r *reader) typeIn(block markdown.Block) {
	for _, s := range stepsOf(block) {
		try := func() error {
			output, err := r.shell(s.command)
			r.T.Logf("$ %s%s", s.command, output)
			if missing := firstMissing(s.shown, output); missing != "" {
				return fmt.Errorf("it does not print %q, but:\n%s", missing, output)
			}
			if err != nil && !onlyLooks.MatchString(s.command) {
				return fmt.Errorf("%w:\n%s", err, output)
			}
			return nil
		}
		if onlyLooks.MatchString(s.command) {
			r.Eventually(s.command, try)
		} else if err := try(); err != nil {
			r.T.Fatalf("%s%v", s.command, err)
		}
	}
}

// varying matches what differs from run to run: IDs, times, ages and counts of repeats.
var varying = regexp.MustCompile(strings.Join([]string{
	`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`,
	`\d{4}-\d\d-\d\dT[\d:]+Z`,
	`\d\d:\d\d:\d\d`,
	`\b(\d+m)?[\d.]+m?s\b( \(x\d+ over \w+\))?`,
}, "|"))

// firstMissing returns the first of the shown lines that the output lacks, in their order. A page may wrap lines, and leave some out.
func firstMissing(shown []string, output string) string {
	squeeze := func(text string) string {
		return strings.Join(strings.Fields(varying.ReplaceAllString(text, "*")), " ")
	}
	rest := squeeze(output)
	for _, line := range slices.DeleteFunc(slices.Clone(shown), func(line string) bool { return strings.TrimSpace(line) == "..." }) {
		_, after, found := strings.Cut(rest, squeeze(line))
		if !found {
			return line
		}
		rest = after
	}
	return ""
}

func TestOutputThatDiffersFromThePageIsNoticed(t *testing.T) {
	shown := []string{"NAME  AGE\n", "...\n", "data  2s\n"}
	for output, want := range map[string]string{
		"NAME AGE\nlogs 1s\ndata 1m5s\n": "",
		"NAME AGE\nlogs 1s\n":            "data  2s\n",
		"data 2s\nNAME AGE\n":            "data  2s\n",
	} {
		if got := firstMissing(shown, output); got != want {
			t.Errorf("%q lacks %q, want %q", output, got, want)
		}
	}
}
