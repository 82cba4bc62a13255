//go:build node

package node

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
)

type state string

const passed, failed, skipped state = "passed", "failed", "skipped"

type result struct {
	state state
	why   string
}

// results are one driver's, by the spec's name without the driver's.
type results map[string]result

// ginkgoReport is the part of Ginkgo's JSON report that is read here.
type ginkgoReport struct {
	SpecReports []struct {
		ContainerHierarchyTexts []string
		LeafNodeText            string
		State                   state
		Failure                 struct{ Message string }
	}
}

// parseReport returns the results by the driver's name.
func parseReport(text []byte) (map[string]results, error) {
	var reports []ginkgoReport
	if err := json.Unmarshal(text, &reports); err != nil {
		return nil, fmt.Errorf("read the suite's report: %w", err)
	}
	external := regexp.MustCompile(`External Storage \[Driver: (\S+)\] (.*)`)
	byDriver := map[string]results{}
	for _, report := range reports {
		for _, spec := range report.SpecReports {
			match := external.FindStringSubmatch(strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " "))
			if match == nil {
				continue
			}
			driver, name := match[1], match[2]
			outcome := result{spec.State, strings.ReplaceAll(spec.Failure.Message, driver, "the driver")}
			switch spec.State {
			case passed:
			case skipped:
				outcome.why = cmp.Or(outcome.why, whyLeftOut(name))
			default:
				// A spec can also time out, panic or be interrupted.
				outcome.state = failed
			}
			if byDriver[driver] == nil {
				byDriver[driver] = results{}
			}
			byDriver[driver][name] = outcome
		}
	}
	return byDriver, nil
}

func (r results) named(want state) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(name string) bool { return r[name].state != want })
}

// summary gives the counts, each failure, and the reason for each kind of skip.
func (r results) summary() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%d passed, %d failed, %d skipped\n", len(r.named(passed)), len(r.named(failed)), len(r.named(skipped)))
	for _, name := range r.named(failed) {
		fmt.Fprintf(&out, "failed: %s\n  %.600s\n", name, r[name].why)
	}
	skips := map[string]int{}
	for _, name := range r.named(skipped) {
		skips[r[name].why]++
	}
	for _, why := range slices.Sorted(maps.Keys(skips)) {
		fmt.Fprintf(&out, "%3d skipped: %s\n", skips[why], why)
	}
	return out.String()
}

// expectEachFeature fails if a feature has no spec that passed, as when a misspelt key of the definition turns it off.
func (r results) expectEachFeature(t *testing.T) {
	if *focus != "" {
		return
	}
	for _, feature := range []string{
		"volumes should store data", "with pvc data source", "with snapshot data source", "Pre-provisioned Snapshot",
		"volume-expand", "volume-modify", "topology", "Generic Ephemeral-volume",
	} {
		if !slices.ContainsFunc(r.named(passed), func(name string) bool { return strings.Contains(name, feature) }) {
			t.Errorf("no spec about %q passed", feature)
		}
	}
}
