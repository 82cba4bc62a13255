package provision

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// Each case starts from a waiting claim whose record was just opened, and lists what differs.
type change func(*situation)

func got(last volume.ReplyKind) change {
	return func(s *situation) {
		s.NoteReply(nil, last.IsRefusal())
		s.last = last
	}
}

func returned(bytes int64) change {
	return func(s *situation) { s.NoteReply(&csi.Volume{VolumeId: "vol", CapacityBytes: bytes}, false) }
}

func failedBefore(s *situation)  { s.MayExist = true }
func changed(s *situation)       { s.requestChanged = true }
func retagged(s *situation)      { s.requestChanged, s.onlyTagsChanged = true, true }
func aborted(s *situation)       { s.stillWorking = true }
func nodeIsGone(s *situation)    { s.nodeGone = true }
func nodeIsUnfit(s *situation)   { s.nodeUnfit = true }
func onItsNode(s *situation)     { s.onRequestedNode = true }
func outOfReach(s *situation)    { s.reachesVolume = false }
func noNodeYet(s *situation)     { s.awaitsNode = true }
func noJournal(s *situation)     { s.canRename = false }
func verified(s *situation)      { s.Verified = true }
func retains(s *situation)       { s.Intent.Policy = corev1.PersistentVolumeReclaimRetain }
func named(s *situation)         { s.NamedByPV = true }
func pvIsRefused(s *situation)   { s.last = volume.PVRefused }
func beingDeleted(s *situation)  { s.Discarding = true }
func threeLeft(s *situation)     { s.leftBehind = 3 }
func spoilt(s *situation)        { s.nameIsSpoilt = true }
func stillAttached(s *situation) { s.Use = "it is attached" }
func placeholder(s *situation) {
	s.Intent.Parameters = map[string]string{"path": "${pvc.metadata.name}"}
}

func TestWhatBecomesOfAWaitingClaimsRecord(t *testing.T) {
	type given = []change
	found, small := returned(10), returned(1)
	refused, noRoom, failed := got(volume.Refused), got(volume.NoRoom), got(volume.Failed)
	for name, tc := range map[string]struct {
		given given
		step  step
		then  sequel
	}{
		"a new record is called":                     {nil, stepCall, 0},
		"a volume is bound":                          {given{found}, stepBind, 0},
		"a first refusal proves that nothing exists": {given{refused}, stepDrop, thenRetry},
		"a later refusal proves nothing":             {given{failed, refused}, stepKeep, thenRetry},
		"a request that was never sent can change":   {given{changed}, stepDrop, thenStartAnew},
		"and so can one that was refused":            {given{refused, changed}, stepDrop, thenStartAnew},

		"a full node is handed back":              {given{onItsNode, noRoom}, stepDrop, thenLeaveFullNode},
		"a full node is handed back after doubt":  {given{onItsNode, failedBefore, noRoom}, stepKeep, thenLeaveFullNode},
		"a full backend is no node's fault":       {given{failedBefore, noRoom}, stepKeep, thenRetry},
		"an unfit node is not waited on for ever": {given{nodeIsUnfit, failed}, stepKeep, thenReconsiderNode},
		"a node that is gone costs no call":       {given{failedBefore, nodeIsGone}, stepKeep, thenLeaveGoneNode},
		"its volume waits for the next node":      {given{found, outOfReach, nodeIsGone}, stepKeep, thenLeaveGoneNode},
		"a volume waits for the scheduler":        {given{found, outOfReach, noNodeYet}, stepKeep, thenAwaitNode},
		"a volume out of reach is left behind":    {given{found, outOfReach}, stepAbandon, thenStartAnew},
		"a changed request is replayed once more": {given{failedBefore, changed}, stepCall, 0},
		"that replay can still serve the claim":   {given{failedBefore, changed, found}, stepBind, 0},
		"an error then moves the claim on":        {given{changed, failed}, stepAbandon, thenStartAnew},
		"and so does no answer":                   {given{changed, got(volume.Unanswered)}, stepAbandon, thenStartAnew},
		"and a Secret that is gone":               {given{changed, got(volume.NoSecret)}, stepAbandon, thenStartAnew},
		"a refused PV keeps its volume":           {given{found, pvIsRefused}, stepKeep, thenRetry},
		"unless the request has changed":          {given{found, pvIsRefused, changed}, stepAbandon, thenStartAnew},

		"a new tag leaves a slow call alone": {given{retagged, got(volume.Unanswered)}, stepKeep, thenRetry},
		"and a driver that is still at work": {given{retagged, failed, aborted}, stepKeep, thenRetry},
		"but the old tag may be the error":   {given{retagged, failed}, stepAbandon, thenStartAnew},
		"or the reason for a later refusal":  {given{retagged, failedBefore, refused}, stepAbandon, thenStartAnew},
		"any other change does not wait":     {given{changed, failed, aborted}, stepAbandon, thenStartAnew},

		"a spoilt name is left behind": {given{failed, spoilt}, stepAbandon, thenStartAnew},
		"no journal: it has to do":     {given{noJournal, failed, spoilt}, stepKeep, thenRetry},

		"no journal: the name is sent again":      {given{noJournal, changed, failed}, stepGiveUp, thenStartAnew},
		"no journal: out of reach, with proof":    {given{noJournal, found, outOfReach, verified}, stepDiscard, thenStartAnew},
		"no journal: out of reach, without proof": {given{noJournal, found, outOfReach, verified, retains}, stepBind, 0},
		"no journal: a half-deleted volume":       {given{noJournal, found, beingDeleted, verified, retains}, stepAskAgain, thenSayKept},

		"an unfit volume needs evidence":      {given{small}, stepVerify, 0},
		"an unfit first reply is deleted":     {given{small, verified, retains}, stepDiscard, thenSayDeleted},
		"an unfit later reply obeys Retain":   {given{failedBefore, small, verified, retains}, stepAbandon, thenSayKept},
		"an unfit volume may be shared":       {given{small, verified, placeholder}, stepAbandon, thenSayKept},
		"an unfit volume may be someone's":    {given{small, verified, named}, stepAbandon, thenSayKept},
		"an unfit volume may be attached":     {given{small, verified, stillAttached}, stepAbandon, thenSayKept},
		"unfit volumes do not pile up":        {given{small, verified, placeholder, threeLeft}, stepAskAgain, thenSayKept},
		"a half-deleted volume is not bound":  {given{found, beingDeleted, verified}, stepDiscard, thenStartAnew},
		"nor if it cannot be deleted":         {given{found, beingDeleted, verified, retains}, stepAbandon, thenStartAnew},
		"nor does it hold up another request": {given{small, beingDeleted, changed}, stepAbandon, thenStartAnew},
	} {
		s := situation{reachesVolume: true, canRename: true}
		s.Intent = translate.VolumeIntent{Request: translate.Request{Name: "pvc-1", Bytes: 10}, Policy: corev1.PersistentVolumeReclaimDelete}
		for _, change := range tc.given {
			change(&s)
		}
		if got, want := decide(s), (decision{tc.step, tc.then}); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}
