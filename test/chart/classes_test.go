package chart

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/yaml"
)

const deleteAfter = "csi-outrigger.io/delete-after"

// The sidecar's parser is tested against the same table. On a VolumeSnapshotClass, only delete-after has an effect.
func TestTheInstallFailsForJustTheClassKeysThatTheSidecarWouldRefuse(t *testing.T) {
	t.Parallel()
	var table map[string]map[string][]string
	if err := yaml.Unmarshal([]byte(readFile(t, "test/chart/testdata/class-keys.yaml")), &table); err != nil {
		t.Fatal(err)
	}
	type class struct{ list, text string }
	var good, bad []class
	for key, verdicts := range table {
		for _, where := range []string{"annotations", "parameters"} {
			classes := func(list, verdict string) (all []class) {
				for _, value := range verdicts[verdict] {
					quoted, _ := json.Marshal(value)
					all = append(all, class{list, fmt.Sprintf("%s: {%q: %s}", where, key, quoted)})
				}
				return all
			}
			good, bad = append(good, classes("storageClasses", "good")...), append(bad, classes("storageClasses", "bad")...)
			bad = append(bad, classes("volumeSnapshotClasses", "bad")...)
			if key == deleteAfter {
				good = append(good, classes("volumeSnapshotClasses", "good")...)
			} else {
				bad = append(bad, classes("volumeSnapshotClasses", "good")...)
			}
		}
	}
	good = append(good, class{"storageClasses", "parameters: {" + deleteAfter + ": 3days}, annotations: {" + deleteAfter + ": 3d}"})
	bad = append(bad,
		class{"storageClasses", "parameters: {" + deleteAfter + ": 3d}, annotations: {" + deleteAfter + ": 3days}"},
		class{"storageClasses", "labels: {" + deleteAfter + ": 3d}"},
		class{"storageClasses", "annotations: {outrigger.io/delete-after: 3d}"})

	valuesOf := func(classes []class) string {
		lists := map[string]string{}
		for i, c := range classes {
			lists[c.list] += fmt.Sprintf("- {name: c%d, %s}\n", i, c.text)
		}
		return "storageClasses:\n" + lists["storageClasses"] + "volumeSnapshotClasses:\n" + lists["volumeSnapshotClasses"]
	}
	render(t, valuesOf(good))
	_, err := helm(t, []string{minimal, valuesOf(bad)}, "template", "x", chartDir)
	if err == nil {
		t.Fatal("the chart took every bad value")
	}
	for i, c := range bad {
		if !strings.Contains(err.Error(), fmt.Sprintf("Class c%d: ", i)) {
			t.Errorf("the chart took %s in %s", c.text, c.list)
		}
	}
	if want := deleteAfter + `: "3days" is not a duration such as 90m, 72h or 7d`; !strings.Contains(err.Error(), want) {
		t.Errorf("the error lacks %q", want)
	}
}

func TestTheNotesPointToThePluginUndeleteAndTheAudit(t *testing.T) {
	t.Parallel()
	for values, audit := range map[string]string{"{}": "auditor.enabled=true", "auditor: {enabled: true}": "kubectl outrigger audit"} {
		notes, err := helm(t, []string{minimal, values}, "install", "x", chartDir, "--dry-run=client")
		if err != nil {
			t.Fatal(err)
		}
		_, text, _ := strings.Cut(string(notes), "\nNOTES:")
		for _, want := range []string{"kubectl outrigger explain", deleteAfter, "kubectl outrigger restore", audit} {
			if !strings.Contains(text, want) {
				t.Errorf("with %s, the notes lack %q:%s", values, want, text)
			}
		}
	}
}

func TestTheDashboardShowsTheTrashRetainedVolumesAndTheAudit(t *testing.T) {
	t.Parallel()
	dashboard := readFile(t, "charts/outrigger/files/dashboard.json")
	for _, metric := range []string{"outrigger_trash_bytes", "outrigger_retained_volumes", "outrigger_audit_findings"} {
		if !strings.Contains(dashboard, metric+"{") {
			t.Errorf("no panel reads %s", metric)
		}
	}
}
