package orphan

import (
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Each case starts from a verified record whose volume may exist, and lists what differs.
type change func(*situation)

func got(last volume.ReplyKind) change { return func(s *situation) { s.last = last } }

func returned(bytes int64) change {
	return func(s *situation) { s.NoteReply(&csi.Volume{VolumeId: "vol", CapacityBytes: bytes}, false) }
}

func parameter(key, value string) change {
	return func(s *situation) { s.Intent.Parameters = map[string]string{key: value} }
}

func presentClass(policy corev1.PersistentVolumeReclaimPolicy, recover string) change {
	class := &storagev1.StorageClass{ReclaimPolicy: &policy, Parameters: map[string]string{wellknown.ClassRecover: recover}}
	return func(s *situation) { s.Intent = s.Intent.Safeguarded(class) }
}

func recordSays(mode translate.Recover) change { return func(s *situation) { s.Intent.Recover = mode } }

func neverSent(s *situation)    { s.MayExist = false }
func movedOn(s *situation)      { s.claimWaitsForLater = true }
func retains(s *situation)      { s.Intent.Policy = corev1.PersistentVolumeReclaimRetain }
func used(s *situation)         { s.MaybeUsed = true }
func byClaimName(s *situation)  { s.NamedAfterClaim = true }
func takenSince(s *situation)   { s.Taken = true }
func named(s *situation)        { s.NamedByPV = true }
func pvIsRefused(s *situation)  { s.last = volume.PVRefused }
func overdue(s *situation)      { s.UnwantedSince = s.now.Add(-s.giveUpAfter) }
func fromTemplate(s *situation) { s.Intent.ClaimParameters = map[string]string{"team": "shop"} }
func threeNewer(s *situation)   { s.newerAbandoned = 3 }
func notVerified(s *situation)  { s.Verified = false }
func claimIsBound(s *situation) { s.BoundHere = true }
func holdsSource(s *situation)  { s.holdsSource = true }
func aMinuteOld(s *situation)   { s.UnwantedSince = s.now.Add(-time.Minute) }
func oneTimedOut(s *situation)  { s.Unanswered = true }
func aborted(s *situation)      { s.stillWorking = true }
func dismissed(s *situation)    { s.dismissed = true }
func elsewhere(s *situation)    { s.ClaimIsElsewhere, s.lateCallWait = true, time.Second }
func hadItsTurn(s *situation)   { s.yieldingSince = s.now.Add(-2 * s.lateCallWait) }
func cloned(s *situation) {
	s.Intent.Source = &translate.Source{Kind: translate.KindClaim, Handle: "origin"}
}
func nameWasSent(s *situation) {
	s.Intent.ClaimParameters = map[string]string{"csi.storage.k8s.io/pvc/name": "data"}
}

func TestWhatBecomesOfARecordThatNoClaimWaitsFor(t *testing.T) {
	type given = []change
	const shared, maybeUsed, byClass = wellknown.RetainedMaybeShared, wellknown.RetainedMaybeUsed, wellknown.RetainedByClass
	found, small, placeholder := returned(10), returned(1), parameter("path", "${pvc.metadata.name}")
	for name, tc := range map[string]struct {
		given given
		step  step
		keep  string
	}{
		"a request that was never sent can go":   {given{neverSent}, stepDrop, ""},
		"an unfit volume gets no PV":             {given{small}, stepDiscard, ""},
		"another node may be given it":           {given{found, elsewhere}, stepYield, ""},
		"even if it is unfit":                    {given{small, elsewhere}, stepYield, ""},
		"or would be kept":                       {given{found, elsewhere, retains}, stepYield, ""},
		"but not for ever":                       {given{found, elsewhere, hadItsTurn}, stepRecover, ""},
		"it starts with evidence":                {given{notVerified}, stepVerify, ""},
		"then replays":                           {nil, stepReplay, ""},
		"also while the claim waits":             {given{movedOn}, stepReplay, ""},
		"but not for a volume that would stay":   {given{movedOn, retains}, stepAwaitClaim, ""},
		"a refusal does not end it":              {given{got(volume.Refused)}, stepRetry, ""},
		"an answer ends it in time":              {given{overdue, got(volume.Failed)}, stepGiveUp, ""},
		"but only after one more replay":         {given{overdue}, stepReplay, ""},
		"no answer never does":                   {given{overdue, got(volume.Unanswered)}, stepRetry, ""},
		"a fourth old record is given up":        {given{threeNewer}, stepGiveUp, ""},
		"a plain clone is replayed":              {given{cloned, retains, used}, stepReplay, ""},
		"a shared clone is not":                  {given{cloned, placeholder}, stepGiveUp, shared},
		"nor one that is named after its claim":  {given{cloned, byClaimName}, stepGiveUp, shared},
		"the claim's name alone is no sign":      {given{cloned, nameWasSent}, stepReplay, ""},
		"a volume that a PV names is that PV's":  {given{found, named}, stepDrop, ""},
		"a refused PV with proof":                {given{found, pvIsRefused}, stepDiscard, ""},
		"a refused PV without proof":             {given{found, pvIsRefused, retains}, stepRetry, ""},
		"a refused PV without proof, at the end": {given{found, pvIsRefused, retains, overdue}, stepGiveUp, byClass},

		"answered failures free the source":   {given{holdsSource, aMinuteOld, got(volume.Failed)}, stepFreeSource, ""},
		"not at once":                         {given{holdsSource, got(volume.Failed)}, stepRetry, ""},
		"not if a call had no answer":         {given{holdsSource, aMinuteOld, oneTimedOut, got(volume.Failed)}, stepRetry, ""},
		"not while the driver is at work":     {given{holdsSource, aMinuteOld, aborted, got(volume.Failed)}, stepRetry, ""},
		"a dismissed record is given up":      {given{dismissed}, stepGiveUp, ""},
		"and its volume is not deleted":       {given{dismissed, small}, stepGiveUp, ""},
		"one with a PV needs no such Warning": {given{dismissed, found, named}, stepDrop, ""},

		"all three conditions hold":         {given{found}, stepRecover, ""},
		"1: the record retains":             {given{found, retains, presentClass("Delete", "")}, stepRecover, byClass},
		"1: the class retains now":          {given{found, presentClass("Retain", "")}, stepRecover, byClass},
		"2: someone else may have worked":   {given{found, used}, stepRecover, maybeUsed},
		"2: the claim names it":             {given{found, claimIsBound}, stepRecover, maybeUsed},
		"2: even if it is unfit":            {given{small, used}, stepRecover, maybeUsed},
		"3: a placeholder":                  {given{found, placeholder}, stepRecover, shared},
		"3: a Go template":                  {given{found, parameter("path", "{{ .PVCName }}")}, stepRecover, shared},
		"3: Outrigger's template":           {given{found, fromTemplate}, stepRecover, shared},
		"3: a switch":                       {given{found, parameter("reuseAccessPoint", "true")}, stepRecover, shared},
		"3: a switch that is off":           {given{found, parameter("reuseAccessPoint", "false")}, stepRecover, ""},
		"3: one directory":                  {given{found, parameter("subDir", "all")}, stepRecover, shared},
		"3: the handle is the claim's name": {given{found, byClaimName}, stepRecover, shared},
		"3: but the class vouches":          {given{found, byClaimName, recordSays("delete")}, stepRecover, ""},
		"3: a later claim has had it":       {given{found, takenSince}, stepRecover, shared},
		"3: the name was sent":              {given{found, nameWasSent}, stepRecover, ""},
		"3: a tag":                          {given{found, parameter("tags", "a={{ .PVCName }}")}, stepRecover, ""},
		"3: recover is retain":              {given{found, recordSays("retain")}, stepRecover, shared},
		"3: recover is retain now":          {given{found, presentClass("Delete", "retain")}, stepRecover, shared},
		"3: recover cannot be read":         {given{found, presentClass("Delete", "retian")}, stepRecover, shared},
		"3: recover is delete":              {given{found, placeholder, recordSays("delete")}, stepRecover, ""},
		"3: recover is no longer delete": {
			given{found, placeholder, recordSays("delete"), presentClass("Delete", "")}, stepRecover, shared,
		},
		"3: delete vouches for 3 alone":     {given{found, used, recordSays("delete")}, stepRecover, maybeUsed},
		"sharing is the reason to be heard": {given{found, placeholder, used, retains}, stepRecover, shared},
	} {
		s := situation{now: time.Now(), giveUpAfter: time.Hour}
		s.Intent = translate.VolumeIntent{Request: translate.Request{Name: "pvc-1", Bytes: 10}, Policy: corev1.PersistentVolumeReclaimDelete}
		s.MayExist, s.Verified = true, true
		for _, change := range tc.given {
			change(&s)
		}
		if d := decide(s); d.step != tc.step || d.keep.Code != tc.keep {
			t.Errorf("%s: got step %d %q, want step %d %q", name, d.step, d.keep.Code, tc.step, tc.keep)
		}
	}
}
