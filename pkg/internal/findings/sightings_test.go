package findings

import (
	"encoding/hex"
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
)

// storedWithProof has the fields that format 1 got later. Every release must open it, and storedSightings beside it.
const (
	storedWithProof = `{"driver":"csi.example.com","tried":"2026-12-01T08:00:00Z",` +
		`"volumes":{"listed":0,"ignored":0,"undecided":0,"totals":{"MissingVolume":{"count":1,"bytes":10}},` +
		`"findings":[{"kind":"MissingVolume","handle":"a","bytes":10,"firstSeen":"2026-12-01T06:00:00Z",` +
		`"hasOwnSource":true,"proof":"EarlierList","detail":"Words."}],"omitted":0}}`
	storedSightings = "3e23e816003959c2" + "ca978112ca1bbd37"
)

func TestProofAndSightingsOpenWholeAndAreWrittenTheSame(t *testing.T) {
	seen, err := hex.DecodeString(storedSightings)
	if err != nil {
		t.Fatal(err)
	}
	stored := &corev1.ConfigMap{
		Data: map[string]string{"format": "1", "report.json": storedWithProof}, BinaryData: map[string][]byte{"volumes.seen": seen},
	}
	report, err := Read(stored)
	if err != nil {
		t.Fatal(err)
	}
	want := Sightings{}
	want.Set("a", Sighting{ListedWhile: Attached | Detached, AbsentWhile: Attached, Verdict: GoneByEarlierList})
	want.Set("b", Sighting{ListedWhile: Detached, ByOwnHandle: true, IsAccountedFor: true})
	written := &corev1.ConfigMap{}
	if err := Write(written, report); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, report.Volumes.Sightings) + cmp.Diff(stored, written); diff != "" {
		t.Error(diff)
	}
}

func TestSightingsAreBoundedAndDamagedOnesAreDropped(t *testing.T) {
	many := Sightings{}
	for i := range maxSightings + 1 {
		many.Set(fmt.Sprint(i), Sighting{})
	}
	encoded := many.encode()
	if len(encoded) != maxSightings*sightingBytes || len(encoded) != many.StoredBytes() {
		t.Errorf("they take %d bytes", len(encoded))
	}
	if got := readSightings(map[string][]byte{"seen": encoded[1:]}, "seen"); got != nil {
		t.Errorf("damaged ones give %d", len(got))
	}
}
