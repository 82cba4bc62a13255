package resize_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	teamKey      = wellknown.ClassMutablePrefix + "team"
	teamTemplate = "${pvc.labels['team']:-nobody}"
	mutableQueue = "outrigger-mutable"
)

// newTaggedBed is a bed whose claim was there before its class got the key for its team.
func newTaggedBed(t *testing.T, flags ...string) *bed {
	b := newBed(t, testdriver.CapModify, flags...)
	b.Annotate(b.class, teamKey, teamTemplate)
	b.waitApplied(b.pv, `{"values":{"team":"nobody"}}`)
	return b
}

func (b *bed) label(o harness.Object, key, value string) {
	b.Patch(o, fmt.Sprintf(`{"metadata":{"labels":{%q:%q}}}`, key, value))
}

func (b *bed) waitApplied(pv *corev1.PersistentVolume, want string) {
	b.T.Helper()
	b.WaitFor(pv, "to note "+want, func() bool { return pv.Annotations[wellknown.AnnApplied] == want })
}

func (b *bed) backendHas(pv *corev1.PersistentVolume) map[string]string {
	volume, _ := b.Driver.Volume(pv.Spec.CSI.VolumeHandle)
	return volume.MutableParameters
}

func (b *bed) modifications() (sent []map[string]string) {
	for _, c := range b.Driver.Calls(testdriver.Modify) {
		sent = append(sent, c.Request.(*csi.ControllerModifyVolumeRequest).MutableParameters)
	}
	return sent
}

func sends(name, value string) func(testdriver.Call) bool {
	return func(c testdriver.Call) bool {
		return c.Request.(*csi.ControllerModifyVolumeRequest).MutableParameters[name] == value
	}
}

func TestANewVolumeGetsItsMutableKeysWithItsCreate(t *testing.T) {
	b := newTaggedBed(t)
	claim := b.Claim("new", b.class, func(c *corev1.PersistentVolumeClaim) { c.Labels = map[string]string{"team": "red"} })
	pv := b.WaitBound(claim)
	expect(b, "what the backend has", map[string]string{"team": "red"}, b.backendHas(pv))
	expect(b, "the PV's note", `{"values":{"team":"red"}}`, pv.Annotations[wellknown.AnnApplied])

	b.label(claim, "team", "blue")
	b.waitApplied(pv, `{"values":{"team":"blue"}}`)
	expect(b, "the calls", []map[string]string{{"team": "nobody"}, {"team": "blue"}}, b.modifications())
}

func TestAnEditOfALabelCostsOneCallAndLeavesTheClaimAlone(t *testing.T) {
	b := newTaggedBed(t, noRetry, "--journal=off")
	before := len(b.api.Requests("", ""))
	b.label(b.claim, "unread", "x")
	b.label(b.claim, "team", "nobody") // as the default
	b.Annotate(b.claim, "team", "not the label")
	b.Annotate(b.class, wellknown.ClassPVLabels, "team")
	b.label(b.claim, "team", "red")
	version := b.claim.ResourceVersion
	b.waitApplied(b.pv, `{"values":{"team":"red"}}`)
	b.WaitEvent(b.claim, wellknown.ReasonParametersApplied, teamKey)
	b.WaitIdle()

	expect(b, "the calls", []map[string]string{{"team": "nobody"}, {"team": "red"}}, b.modifications())
	expect(b, "the writes", []string{patchPV, patchPV}, harness.Writes(b.api, before))
	b.Get(b.claim)
	expect(b, "the claim's version", version, b.claim.ResourceVersion)
	b.ExpectNoWarnings()

	b.sidecar.Restart()
	b.label(b.claim, "team", "blue")
	b.waitApplied(b.pv, `{"values":{"team":"blue"}}`)
	expect(b, "the number of calls after a restart", 3, len(b.modifications()))
}

func TestBoundClaimsAreWatchedOnlyWhileAClassHasAMutableKey(t *testing.T) {
	b := newBed(t, testdriver.CapModify)
	b.CatchUp()
	expect(b, "the watches of claims", 1, len(b.api.Requests("watch", "persistentvolumeclaims")))
	expect(b, "the requests for namespaces", 0, len(b.api.Requests("", "namespaces")))

	b.Annotate(b.class, teamKey, teamTemplate)
	b.waitApplied(b.pv, `{"values":{"team":"nobody"}}`)
	b.Until("a second watch of claims", func() bool { return len(b.api.Requests("watch", "persistentvolumeclaims")) == 2 })

	b.Update(b.class, func() { delete(b.class.Annotations, teamKey) })
	b.WaitEvent(b.claim, wellknown.ReasonParametersLeft, teamKey, "cannot unset")
	b.waitApplied(b.pv, "")
	b.label(b.claim, "team", "red")
	b.CatchUp()
	expect(b, "the calls", 1, len(b.modifications()))
	expect(b, "the watches of claims at the end", 2, len(b.api.Requests("watch", "persistentvolumeclaims")))
	expect(b, "the requests for namespaces at the end", 0, len(b.api.Requests("", "namespaces")))
}

func TestAClassesVolumesAreCoveredWithinTheLimitOnCalls(t *testing.T) {
	b := newBed(t, testdriver.CapModify, "--max-in-flight=modify=2")
	pvs := []*corev1.PersistentVolume{b.pv}
	var claims []*corev1.PersistentVolumeClaim
	for i := range 7 {
		claims = append(claims, b.Claim(fmt.Sprint("data-", i), b.class))
	}
	for _, claim := range claims {
		pvs = append(pvs, b.WaitBound(claim))
	}
	other := b.WaitBound(b.Claim("other", b.Class("untagged")))
	b.Driver.Inject(testdriver.Fault{
		Method: testdriver.Modify, Serves: 2, Overload: status.Error(codes.ResourceExhausted, "too many"), Delay: 50 * time.Millisecond,
	})

	b.Annotate(b.class, wellknown.ClassMutablePrefix+"claim", "${pvc.name}")
	for _, pv := range pvs {
		b.waitApplied(pv, fmt.Sprintf(`{"values":{"claim":%q}}`, pv.Spec.ClaimRef.Name))
	}
	expect(b, "the calls", len(pvs), len(b.modifications()))
	expect(b, "the other class's volume", 0, len(b.backendHas(other)))
	b.ExpectNoWarnings()
}

func TestNoCrashLosesAnEditOfALabel(t *testing.T) {
	t.Parallel()
	for _, at := range harness.CrashPoints(patchPV, string(testdriver.Modify), patchPV) {
		// A label that goes back looks as if nothing had happened.
		for _, last := range []string{"red", "nobody"} {
			t.Run(fmt.Sprint(at, last), func(t *testing.T) {
				b := newTaggedBed(t, "--late-call-wait=200ms")
				b.KillAt(b.sidecar, b.api, at)
				b.label(b.claim, "team", "red")
				b.sidecar.WaitExit()
				b.label(b.claim, "team", last)
				b.sidecar.Start()
				b.waitApplied(b.pv, fmt.Sprintf(`{"values":{"team":%q}}`, last))
				expect(b, "what the backend has", map[string]string{"team": last}, b.backendHas(b.pv))
			})
		}
	}
}

func TestACallThatLandsLateDoesNotUndoALaterEdit(t *testing.T) {
	b := newTaggedBed(t, "--modify-timeout=300ms", "--late-call-wait=4s", noRetry)
	slow := b.Driver.Inject(testdriver.Fault{Method: testdriver.Modify, Match: sends("team", "red"), Hang: true, Late: true})
	b.label(b.claim, "team", "red")
	b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, teamKey)
	b.label(b.claim, "team", "blue")
	b.WaitEvent(b.claim, wellknown.ReasonParametersApplying, "an older call may still take effect")
	slow.Remove()
	b.waitApplied(b.pv, `{"values":{"team":"blue"}}`)

	expect(b, "the calls", []map[string]string{{"team": "nobody"}, {"team": "red"}, {"team": "blue"}, {"team": "blue"}}, b.modifications())
	expect(b, "what the backend has", "blue", b.backendHas(b.pv)["team"])
	b.WaitMessage(b.pv)
}

func TestARefusedValueNamesItsKeyAndHoldsUpNoOther(t *testing.T) {
	b := newTaggedBed(t, noRetry)
	b.Annotate(b.class, wellknown.ClassMutablePrefix+"owner", "${pvc.labels['owner']:-nobody}")
	b.waitApplied(b.pv, `{"values":{"owner":"nobody","team":"nobody"}}`)
	b.Driver.Inject(testdriver.Fault{
		Method: testdriver.Modify, Match: sends("team", "bad"), Err: status.Error(codes.InvalidArgument, driverWords),
	})

	b.Patch(b.claim, `{"metadata":{"labels":{"team":"bad","owner":"ops"}}}`)
	warning := b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, teamKey, driverWords, "Correct the value", "Next try in 30m")
	expect(b, "whether it blames the other key", false, strings.Contains(warning.Message, "owner"))
	expect(b, "what the backend has", map[string]string{"owner": "ops", "team": "nobody"}, b.backendHas(b.pv))
	b.WaitMessage(b.pv, teamKey)
	b.Get(b.claim)
	expect(b, "the claim's conditions", 0, len(b.conditions()))

	b.label(b.claim, "team", "good")
	b.waitApplied(b.pv, `{"values":{"owner":"ops","team":"good"}}`)
	b.WaitMessage(b.pv)
}

func TestALabelThatGoesSendsTheDefaultOrSaysSo(t *testing.T) {
	b := newTaggedBed(t, noRetry)
	b.Patch(b.claim, `{"metadata":{"labels":{"team":"red","owner":"ops"}}}`)
	b.Annotate(b.class, wellknown.ClassMutablePrefix+"owner", "${pvc.labels['owner']}")
	b.waitApplied(b.pv, `{"values":{"owner":"ops","team":"red"}}`)

	b.Patch(b.claim, `{"metadata":{"labels":null}}`)
	b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, "mutable.owner", "cannot unset", `Set the label "owner" on the claim`)
	expect(b, "what the backend has", map[string]string{"owner": "ops", "team": "nobody"}, b.backendHas(b.pv))

	b.label(b.claim, "owner", "dev")
	b.waitApplied(b.pv, `{"values":{"owner":"dev","team":"nobody"}}`)
	b.WaitMessage(b.pv)
}

func TestAMistakeInAMutableKeyIsNamedAndItsCorrectionIsTriedAtOnce(t *testing.T) {
	b := newBed(t, testdriver.CapModify, noRetry)
	b.Annotate(b.class, teamKey, "${pvc.label['team']}")
	b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, teamKey, "did you mean pvc.labels")
	b.Annotate(b.class, teamKey, teamTemplate)
	b.waitApplied(b.pv, `{"values":{"team":"nobody"}}`)
	b.WaitMessage(b.pv)
}

func TestADriverThatCannotModifyGetsNoMutableKey(t *testing.T) {
	b := newBed(t, testdriver.CapExpand, noRetry)
	b.Annotate(b.class, teamKey, teamTemplate)
	b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, teamKey, "MODIFY_VOLUME")
	claim := b.Claim("new", b.class)
	b.WaitEvent(claim, wellknown.ReasonProvisioningFailed, teamKey, "MODIFY_VOLUME")

	b.Update(b.class, func() { delete(b.class.Annotations, teamKey) })
	b.WaitBound(claim)
	b.WaitMessage(b.pv)
	expect(b, "the calls", 0, len(b.modifications()))
}

func TestATenantsAnnotationStaysText(t *testing.T) {
	b := newBed(t, testdriver.CapModify)
	b.Annotate(b.claim, "note", "${pv.name} {{ .PVName }}")
	b.Update(b.class, func() {
		metav1.SetMetaDataAnnotation(&b.class.ObjectMeta, wellknown.ClassMutablePrefix+"note", "${pvc.annotations['note']}")
		metav1.SetMetaDataAnnotation(&b.class.ObjectMeta, wellknown.ClassMutablePrefix+"tagSpecification_1", "note=${pvc.annotations['note']}")
	})
	b.WaitEvent(b.claim, wellknown.ReasonParametersApplied)
	has := b.backendHas(b.pv)
	expect(b, "a plain parameter", "${pv.name} {{ .PVName }}", has["note"])
	expect(b, "one that EBS would expand", `note=${{"{"}}pv.name} {{"{"}}{{"{"}} .PVName }}`, has["tagSpecification_1"])
}

func TestAMutableKeyFollowsItsNamespacesLabelOnceThatMayBeWatched(t *testing.T) {
	b := newBed(t, testdriver.CapModify, noRetry)
	b.Annotate(b.class, teamKey, teamTemplate)
	b.Annotate(b.class, wellknown.ClassMutablePrefix+"cost", "${namespace.labels['cost']:-none}")
	b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, "mutable.cost", "list and watch on namespaces", "Grant this permission")
	b.waitApplied(b.pv, `{"values":{"team":"nobody"}}`)

	b.Grant(b.account, harness.RBAC{}.With(harness.Rule("", "namespaces", "list watch")))
	b.waitApplied(b.pv, `{"values":{"cost":"none","team":"nobody"}}`)
	b.label(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.Namespace}}, "cost", "42")
	b.waitApplied(b.pv, `{"values":{"cost":"42","team":"nobody"}}`)
	b.WaitMessage(b.pv)
}

func TestAnAttributesClassWinsOverAMutableKeyForAsLongAsTheVolumeHasIt(t *testing.T) {
	b := newTaggedBed(t, noRetry)
	b.Annotate(b.class, wellknown.ClassMutablePrefix+"tier", "${pvc.labels['tier']:-plain}")
	b.waitApplied(b.pv, `{"values":{"team":"nobody","tier":"plain"}}`)
	gold := b.AttributesClass("gold")
	b.ChangeClass(b.claim, "gold")
	b.WaitClass(b.claim, "gold")
	b.Patch(b.claim, `{"metadata":{"labels":{"team":"red","tier":"free"}}}`)
	b.waitApplied(b.pv, `{"values":{"team":"red"}}`)
	expect(b, "what the backend has", map[string]string{"team": "red", "tier": "gold"}, b.backendHas(b.pv))

	created := b.WaitBound(b.Claim("new", b.class, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeAttributesClassName = &gold.Name }))
	expect(b, "a new volume", map[string]string{"team": "nobody", "tier": "gold"}, b.backendHas(created))

	b.Create(&storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: b.Name("quick"), Labels: gold.Labels},
		DriverName: gold.DriverName, Parameters: map[string]string{"iops": "9"},
	})
	b.ChangeClass(b.claim, "quick")
	b.waitApplied(b.pv, `{"values":{"team":"red","tier":"free"}}`)
	b.WaitIdle()
	expect(b, "the calls", []map[string]string{
		{"team": "nobody"}, {"team": "nobody", "tier": "plain"}, {"tier": "gold"}, {"team": "red"},
		{"iops": "9"}, {"team": "red", "tier": "free"},
	}, b.modifications())
}

func TestAMutableKeyAndAChangeOfClassTakeTurns(t *testing.T) {
	b := newTaggedBed(t, noRetry)
	b.AttributesClass("gold")
	var classEnded atomic.Bool
	held := b.Driver.Inject(testdriver.Fault{
		Method: testdriver.Modify, Match: sends("tier", "gold"), Hang: true, After: func(testdriver.Call) { classEnded.Store(true) },
	})
	var overlapped atomic.Bool
	b.Driver.Inject(testdriver.Fault{
		Method: testdriver.Modify, Match: sends("team", "red"), Before: func(testdriver.Call) { overlapped.Store(!classEnded.Load()) },
	})
	b.ChangeClass(b.claim, "gold")
	b.WaitHit(held)
	b.label(b.claim, "team", "red")
	b.sidecar.WaitRunning(mutableQueue, 100*time.Millisecond)
	held.Remove()
	b.waitApplied(b.pv, `{"values":{"team":"red"}}`)
	b.WaitClass(b.claim, "gold")
	expect(b, "whether the calls overlapped", false, overlapped.Load())
}

func TestARefusedClassHoldsUpNoMutableKey(t *testing.T) {
	b := newTaggedBed(t, noRetry)
	b.AttributesClass("gold")
	b.failTier("gold", codes.Internal)
	b.ChangeClass(b.claim, "gold")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeModifyFailed)
	b.label(b.claim, "team", "red")
	b.waitApplied(b.pv, `{"values":{"team":"red"}}`)
	names := slices.Sorted(maps.Keys(b.backendHas(b.pv)))
	expect(b, "what the backend has", []string{"team"}, names)
	expect(b, "the calls", []string{"", "gold", ""}, b.tiers())
}

func TestACallThatLandsLateDoesNotUndoAChangeOfClass(t *testing.T) {
	b := newTaggedBed(t, "--modify-timeout=300ms", "--late-call-wait=4s", noRetry)
	b.AttributesClass("gold")
	slow := b.Driver.Inject(testdriver.Fault{Method: testdriver.Modify, Match: sends("tier", "plain"), Hang: true, Late: true})
	b.Annotate(b.class, wellknown.ClassMutablePrefix+"tier", "plain")
	b.WaitEvent(b.claim, wellknown.ReasonParametersFailed, "mutable.tier")
	b.ChangeClass(b.claim, "gold")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeModify, "an earlier call for this volume may still take effect")
	slow.Remove()
	b.WaitClass(b.claim, "gold")
	b.WaitMessage(b.pv)
	expect(b, "what the backend has", "gold", b.backendHas(b.pv)["tier"])
}

func TestAnInfeasibleClassOverridesNoMutableKey(t *testing.T) {
	b := newBed(t, testdriver.CapModify, noRetry)
	b.Annotate(b.class, wellknown.ClassMutablePrefix+"tier", "${pvc.labels['tier']:-plain}")
	b.waitApplied(b.pv, `{"values":{"tier":"plain"}}`)
	b.AttributesClass("gold")
	b.failTier("gold", codes.InvalidArgument)
	b.ChangeClass(b.claim, "gold")
	b.waitModifyStatus(corev1.PersistentVolumeClaimModifyVolumeInfeasible)
	b.label(b.claim, "tier", "free")
	b.waitApplied(b.pv, `{"values":{"tier":"free"}}`)
}
