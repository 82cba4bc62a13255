package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func sourceFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "a.go")
	if err := os.WriteFile(path, []byte("package a\n\n"+text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAConstantsCommentGetsValuesForNames(t *testing.T) {
	p := &page{}
	path := sourceFile(t, `const prefix = "x/"
const AnnOne = prefix + "one"
// ReasonTwo (Warning on a PV): It has
// AnnOne.
const ReasonTwo = "Two"`)
	want := []entry{{name: "Two", eventType: "Warning", detail: "a PV", text: "It has `x/one`."}}
	if got := p.constants(p.parse(path), "^Reason"); !slices.Equal(got, want) || p.err != nil {
		t.Errorf("got %q, %v", got, p.err)
	}
}

func TestAMetricHasTheLabelsOfItsOwnDefinition(t *testing.T) {
	p := &page{}
	path := sourceFile(t, `import "github.com/prometheus/client_golang/prometheus"
func f() {
	byKind := []string{"kind"}
	m := metrics{a: vector(options("a_total", "A."), byKind), b: gauge(prometheus.GaugeOpts{Name: "b_bytes", Help: "B."})}
}`)
	want := []entry{{name: "a_total", detail: "`kind`", text: "A."}, {name: "b_bytes", text: "B."}}
	if got := metricsIn(p.parse(path)); !slices.Equal(got, want) || p.err != nil {
		t.Errorf("got %q, %v", got, p.err)
	}
}

func TestAMissingOrStaleDescriptionFails(t *testing.T) {
	path := sourceFile(t, "// Codes:\n//   - Old: Gone.\n\nconst AnnBare = \"bare\"\n")
	p := &page{}
	p.table(p.constants(p.parse(path), "^Ann"), "Name", "Meaning")
	p.listedFor(path, []string{"New"})
	for _, want := range []string{"bare has no description", "New has no description", "describes Old"} {
		if p.err == nil || !strings.Contains(p.err.Error(), want) {
			t.Errorf("got %v, want %q", p.err, want)
		}
	}
}

func TestAnEventCanHaveEitherType(t *testing.T) {
	want := entry{name: "Two", eventType: "Normal or Warning", detail: "a PV", text: "Text."}
	if got := describe("Two (Normal or Warning on a PV): Text."); got != want {
		t.Errorf("got %q", got)
	}
}
