package stalls_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestRestoresOfOneSnapshotTakeTurnsOnceItIsBusy(t *testing.T) {
	b := newBed(t, everyCall, noRetry()...)
	snapshot, _ := b.snapshot()
	b.WaitReady(snapshot)
	class := b.Class("locking", harness.Habits(testdriver.AbortedForBusySource))
	var restores []*claim
	for i := range 20 {
		restores = append(restores, b.Claim(fmt.Sprint("restore-", i), class, harness.RestoreOf(snapshot)))
	}
	for _, restore := range restores {
		b.WaitBound(restore)
	}
	calls := map[string]int{}
	for _, c := range b.Driver.Calls(testdriver.Create) {
		calls[c.Name]++
	}
	if most := slices.Max(slices.Collect(maps.Values(calls))); most > 2 {
		t.Errorf("a restore took %d calls, want at most one that finds the source busy", most)
	}
	b.ExpectNoWarnings()
}

func TestRestoresRunTogetherOnADriverThatAllowsIt(t *testing.T) {
	b := newBed(t, everyCall, noRetry("--timeout=10m")...)
	source, _ := b.bound("source")
	copying, class := b.hang(testdriver.Create), b.Class("clones")
	for i := range 6 {
		b.Claim(fmt.Sprint("clone-", i), class, harness.CloneOf(source))
	}
	b.waitHits(copying, 6)
}

// failingClone makes a clone into a pool that does not exist, and deletes both claims.
func (b *bed) failingClone() (source *claim, sourcePV *volume, clone *claim) {
	source, sourcePV = b.bound("source")
	b.Driver.SetMissingPools("missing")
	class := b.Class("clones", harness.Param(testdriver.ParamPool, "missing"), harness.Habits(testdriver.InternalForErrors))
	clone = b.Claim("clone", class, harness.CloneOf(source))
	b.WaitEvent(clone, wellknown.ReasonProvisioningFailed, "Internal")
	b.Delete(clone, source)
	return source, sourcePV, clone
}

func TestACloneThatOnlyFailsLetsItsSourceGoAndIsStillReplayed(t *testing.T) {
	b := newBed(t, everyCall, harness.FastRetry()...)
	b.Timeout = 2 * time.Minute
	source, sourcePV, _ := b.failingClone()
	b.WaitGone(source, sourcePV)
	b.WaitCalls(testdriver.Create, b.Driver.Count(testdriver.Create)+2)
	b.sidecar.WaitMetric("outrigger_journal_open_records", 1)
}

func TestADismissedRecordIsGivenUpAtOnceAndByName(t *testing.T) {
	b := newBed(t, everyCall, noRetry("--provisioner-timeout=1s")...)
	source, sourcePV := b.bound("source")
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, LoseReply: true})
	clone := b.Claim("clone", b.Class("clones"), harness.CloneOf(source))
	b.waitWarning(clone)
	name := "pvc-" + string(clone.UID)
	if output, code := b.plugin("dismiss", name, "--yes"); code != 1 || !strings.Contains(output, "delete that claim first") {
		t.Fatalf("a record that its claim waits for: %d, %s", code, output)
	}

	b.Delete(clone, source)
	held := b.WaitEvent(source, wellknown.ReasonSourceHeld, name)
	if output, code := b.plugin("dismiss", name); code != 1 || !strings.Contains(output, "nothing was changed") {
		t.Fatalf("without a yes: %d, %s", code, output)
	}
	b.dismiss(held.Message)
	b.WaitEvent(clone, wellknown.ReasonVolumeGivenUp, name, "dismissed")
	b.WaitGone(source, sourcePV)
	expect(b, "the volumes that are left", 1, len(b.Driver.Volumes()))
	if output, code := b.plugin("dismiss", name, "--yes"); code != 1 || !strings.Contains(output, "may have ended already") {
		t.Errorf("a second time: %d, %s", code, output)
	}
}

func TestANameThatAFailedCallHasSpoiltIsLeftForAnother(t *testing.T) {
	b := newBed(t, 0, harness.FastRetry()...)
	isFirst := func(c testdriver.Call) bool { return c.Name == b.Driver.Calls(testdriver.Create)[0].Name }
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Times: 1, Err: status.Error(codes.Internal, driverWords)})
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: isFirst, Err: status.Error(codes.AlreadyExists, driverWords)})
	c, pv := b.bound("data")
	first := "pvc-" + string(c.UID)
	expect(b, "that it has its first name", false, pv.Name == first)
	b.WaitEvent(c, wellknown.ReasonProvisioningFailed, "does not hold up the claim", first)
}

// Such a volume may be this claim's own, with its data, as after a restore of the cluster.
func TestANameThatIsTakenFromTheStartIsNotLeft(t *testing.T) {
	b := newBed(t, 0, harness.FastRetry()...)
	b.refuse(testdriver.Create, codes.AlreadyExists)
	c := b.Claim("data", b.Class("fast"))
	b.WaitEvent(c, wellknown.ReasonProvisioningFailed, "delete the claim and make it again")
	for _, call := range b.WaitCalls(testdriver.Create, 4) {
		expect(b, "the name", "pvc-"+string(c.UID), call.Name)
	}
}

func TestAnErrorNamesWhatItsClassShowsAnywayAndNoSecret(t *testing.T) {
	b := newBed(t, 0)
	b.Secret("ceph", map[string]string{"userID": "kubernetes", "userKey": "hunter22"})
	b.Driver.Inject(testdriver.Fault{Err: status.Error(codes.Internal, "pool (kubernetes) not found with key hunter22")})
	c := b.Claim("data", b.Class("rbd", b.withSecret("provisioner", "ceph"), harness.Param(testdriver.ParamPool, "kubernetes")))
	b.WaitEvent(c, wellknown.ReasonProvisioningFailed, "pool (kubernetes) not found with key ***",
		"what the StorageClass or the data source names")
}
