package mutable

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

func keysOf(templates map[string]string) map[string]key {
	keys := map[string]key{}
	for name, text := range templates {
		template, mistake := translate.ParseParameter(name, text)
		keys[name] = key{template, mistake}
	}
	return keys
}

func TestWhatAVolumeNeeds(t *testing.T) {
	type values = map[string]string
	const team = "${pvc.labels['team']}"
	for name, tc := range map[string]struct {
		templates, labels, applied values
		overridden, changed        []string
		problem                    string
	}{
		"a first value":       {templates: values{"a": team}, labels: values{"team": "x"}, changed: []string{"a"}},
		"the same value":      {templates: values{"a": team}, labels: values{"team": "x"}, applied: values{"a": "x"}},
		"another value":       {templates: values{"a": team}, labels: values{"team": "y"}, applied: values{"a": "x"}, changed: []string{"a"}},
		"a first empty value": {templates: values{"a": team}, labels: values{"team": ""}, changed: []string{"a"}},
		"a default":           {templates: values{"a": "${pvc.labels['team']:-none}"}, applied: values{"a": "x"}, changed: []string{"a"}},
		"no value":            {templates: values{"a": team, "b": "fixed"}, changed: []string{"b"}, problem: "cannot unset"},
		"a mistake":           {templates: values{"a": "${pvc}", "b": "fixed"}, changed: []string{"b"}, problem: "mutable.a: at position 1"},
		"no namespace":        {templates: values{"a": "${namespace.labels['a']:-x}"}, problem: "forbidden"},
		"overridden":          {templates: values{"a": team, "b": "fixed"}, overridden: []string{"a", "b"}},
	} {
		t.Run(name, func(t *testing.T) {
			claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Labels: tc.labels}}
			wanted := wishFor(keysOf(tc.templates), translate.Input{Claim: claim}, errors.New("forbidden")).without(tc.overridden)
			if diff := cmp.Diff(tc.changed, wanted.changed(translate.Applied{Values: tc.applied})); diff != "" {
				t.Errorf("the changed names differ: %s", diff)
			}
			problem := wanted.problem()
			if (problem == nil) != (tc.problem == "") || problem != nil && !strings.Contains(problem.Error(), tc.problem) {
				t.Errorf("the problem is %v, want %q", problem, tc.problem)
			}
		})
	}
}

func TestAChangeIsTriedAloneBesideTheValuesThatTheDriverHas(t *testing.T) {
	wanted := wish{values: map[string]string{"kept": "1", "first": "2", "second": "3"}}
	applied := translate.Applied{Values: map[string]string{"kept": "1", "second": "old"}}
	got := slices.Sorted(maps.Keys(wanted.only("first", applied)))
	if want := []string{"first", "kept"}; !slices.Equal(got, want) {
		t.Errorf("sent %v, want %v", got, want)
	}
}
