package translate

import (
	"math/rand/v2"
	"strings"
	"testing"
	"text/template"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestAPVsNoteOfAppliedValuesOpens(t *testing.T) {
	for text, want := range map[string]Applied{
		`{"values":{"team":"red"},"sending":true}`: {Values: map[string]string{"team": "red"}, Sending: true},
		`{"values":{"team":"red","size":1}}`:       {},
		"":                                         {},
	} {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{wellknown.AnnApplied: text}}}
		if diff := cmp.Diff(want, AppliedOf(pv)); diff != "" {
			t.Errorf("%q: %s", text, diff)
		}
	}
}

// EBS runs the value of a tag as a Go template.
func TestWhatATenantWritesIntoATagOfEBSComesOutAsItIs(t *testing.T) {
	both, err := ParseTemplate("${pvc.annotations['a']}${pvc.annotations['b']}")
	if err != nil {
		t.Fatal(err)
	}
	random := rand.New(rand.NewPCG(1, 2))
	pieces := []string{"{", "}", "{{", "}}", `"`, ".PVName", " ", "-", "=", "\\"}
	text := func() (s string) {
		for range random.IntN(6) {
			s += pieces[random.IntN(len(pieces))]
		}
		return s
	}
	for range 2000 {
		a, b := text(), text()
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"a": a, "b": b}}}
		sent, err := Input{Claim: claim}.Render("tagSpecification_1", both)
		if err != nil {
			t.Fatal(err)
		}
		var tag strings.Builder
		if err := template.Must(template.New("").Parse(sent)).Execute(&tag, nil); err != nil || tag.String() != a+b {
			t.Fatalf("%q and %q became the tag %q (%v)", a, b, tag.String(), err)
		}
	}
}

func TestMutableParametersPastCSIsLimitAreRefused(t *testing.T) {
	if err := CheckMutableSize(map[string]string{"a": strings.Repeat("x", maxMapSize-1)}); err != nil {
		t.Errorf("at the limit: %v", err)
	}
	if err := CheckMutableSize(map[string]string{"a": strings.Repeat("x", maxMapSize)}); err == nil {
		t.Error("a request past the limit was taken")
	}
}
