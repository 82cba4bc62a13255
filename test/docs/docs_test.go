// Package docs checks the manual's links and its length. test/demo runs its commands.
package docs

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/markdown"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

const (
	root = "../../"
	// home is what the chart and the plugin put before a page's path.
	home = "https://github.com/csi-outrigger/outrigger/blob/main/"
	// maxWords keeps the manual short enough to read. The generated reference does not count, nor the changelog.
	maxWords = 16000
)

// files returns the paths of the repository's sources whose names match.
func files(t *testing.T, pattern string) (found []string) {
	t.Helper()
	matches := regexp.MustCompile(pattern).MatchString
	err := fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		if slices.Contains([]string{".git", "bin", "dist"}, name) && entry.IsDir() {
			return fs.SkipDir
		}
		if err == nil && !entry.IsDir() && matches(name) {
			found = append(found, name)
		}
		return err
	})
	if err != nil || len(found) == 0 {
		t.Fatalf("found no file that matches %s: %v", pattern, err)
	}
	return found
}

func read(t *testing.T, name string) markdown.Page {
	t.Helper()
	page, err := markdown.Read(root + name)
	if err != nil {
		t.Fatal(err)
	}
	return page
}

// follow returns what is wrong with a path from the repository's root, which may have an anchor.
func follow(target string) error {
	name, anchor, hasAnchor := strings.Cut(target, "#")
	if _, err := os.Stat(root + name); err != nil || !hasAnchor {
		return err
	}
	page, err := markdown.Read(root + name)
	if err == nil && !slices.Contains(page.Anchors, anchor) {
		return fmt.Errorf("%s has no heading for #%s", name, anchor)
	}
	return err
}

func TestABrokenLinkIsNoticed(t *testing.T) {
	for target, works := range map[string]bool{"README.md#limits": true, "README.md#no-such-heading": false, "docs/no-such-page": false} {
		if err := follow(target); (err == nil) != works {
			t.Errorf("%s gave %v", target, err)
		}
	}
}

func TestEveryLinkOfAPageLeadsSomewhere(t *testing.T) {
	for _, name := range files(t, `\.md$`) {
		for _, link := range read(t, name).Links {
			target := path.Join(path.Dir(name), link)
			switch {
			case strings.HasPrefix(link, "#"):
				target = name + link
			case strings.HasPrefix(link, home):
				target = strings.TrimPrefix(link, home)
			case strings.Contains(link, "://"):
				t.Errorf("%s links to %s, which no test can follow", name, link)
				continue
			}
			if err := follow(target); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}

var mention = regexp.MustCompile(`\b(docs/[\w-]+|README|SECURITY|CHANGELOG|CONTRIBUTING)\.md(#[a-z0-9-]+)?`)

func TestEveryPageThatAMessageOrACommentNamesExists(t *testing.T) {
	mentions := 0
	for _, name := range files(t, `(\.(go|yaml|tpl|txt|json)|Makefile|Dockerfile)$`) {
		source, err := os.ReadFile(root + name)
		if err != nil {
			t.Fatal(err)
		}
		if name == "test/docs/docs_test.go" {
			continue
		}
		for _, target := range mention.FindAllString(string(source), -1) {
			mentions++
			if err := follow(target); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
	if mentions == 0 {
		t.Error("found no mention of a page")
	}
}

// render returns the chart's manifests and notes for some values.
func render(t *testing.T, values string) string {
	t.Helper()
	helm, err := tools.Find(t.Context(), "helm")
	if err != nil {
		t.Fatal(err)
	}
	install := exec.CommandContext(t.Context(), helm, "install", "x", root+"charts/outrigger", "--dry-run=client", "--values=-")
	install.Env, install.Stdin = append(os.Environ(), "KUBECONFIG="+os.DevNull), strings.NewReader(values)
	output, err := install.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s\n%s", err, output, values)
	}
	return string(output)
}

func TestTheChartTakesEveryExampleOfValues(t *testing.T) {
	examples := 0
	for _, name := range files(t, `^docs/.*\.md$`) {
		for _, block := range read(t, name).Blocks {
			if block.Language == "yaml" && strings.Contains("\n"+block.Text, "\ndriver:") {
				render(t, block.Text)
				examples++
			}
		}
	}
	if examples == 0 {
		t.Error("found no example")
	}
}

func TestEveryLinkOfTheChartsAlertsAndNotesLeadsSomewhere(t *testing.T) {
	const values = `{driver: {name: csi.example.com, image: example.com/driver},
  alerts: {enabled: true}, auditor: {enabled: true}, podMonitor: {enabled: true}}`
	alerts, notes, _ := strings.Cut(render(t, values), "\nNOTES:\n")
	for what, text := range map[string]string{"alerts": alerts, "notes": notes} {
		links := regexp.MustCompile(`https://[^\s"']+`).FindAllString(text, -1)
		if len(links) == 0 {
			t.Errorf("the %s have no link", what)
		}
		for _, link := range links {
			if err := follow(strings.TrimPrefix(link, home)); err != nil {
				t.Errorf("the %s: %v", what, err)
			}
		}
	}
}

func TestTheReadmeLinksToEveryPage(t *testing.T) {
	links := read(t, "README.md").Links
	for _, name := range files(t, `^docs/.*\.md$`) {
		if !slices.Contains(links, name) {
			t.Errorf("the README's map lacks %s", name)
		}
	}
}

func TestTheManualStaysShort(t *testing.T) {
	words := 0
	for _, name := range files(t, `^(docs/.*|README|SECURITY|CONTRIBUTING)\.md$`) {
		if page := read(t, name); !page.Generated {
			words += len(strings.Fields(page.Prose))
		}
	}
	t.Logf("%d words", words)
	if words > maxWords {
		t.Errorf("the manual has %d words, and may have %d. Move what nobody needs to read into the code's comments", words, maxWords)
	}
}
