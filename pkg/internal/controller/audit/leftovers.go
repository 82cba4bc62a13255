package audit

import (
	"cmp"
	"context"
	"os"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Where no list can show a leak, the report has what Outrigger itself has left in the backend.

// readWarningsEvery is well within the hour after which an Event expires by default.
const readWarningsEvery = 20 * time.Minute

func (a *auditor) cannotListLeakedVolumes() bool {
	return !a.driver.Capabilities.List || a.lists.OmitsLeaks
}

func (a *auditor) cannotListLeakedSnapshots() bool {
	return a.driver.Capabilities.Snapshot && !a.driver.Capabilities.ListSnapshots
}

func (a *auditor) findLeftovers(ctx context.Context) {
	if a.cannotListLeakedVolumes() {
		a.extras.update(findings.RetainedVolume, a.retainedVolumes(), nil)
		found, err := a.givenUp(ctx, findings.GivenUpVolume, wellknown.ReasonVolumeGivenUp)
		a.extras.update(findings.GivenUpVolume, found, err)
	} else {
		a.extras.update(findings.RetainedVolume, nil, nil)
		a.extras.update(findings.GivenUpVolume, nil, nil)
	}
	if a.cannotListLeakedSnapshots() {
		found, err := a.givenUp(ctx, findings.GivenUpSnapshot, wellknown.ReasonSnapshotGivenUp)
		a.extras.update(findings.GivenUpSnapshot, found, err)
	} else {
		a.extras.update(findings.GivenUpSnapshot, nil, nil)
	}
}

func (a *auditor) retainedVolumes() (found []findings.Finding) {
	for pv := range a.cluster.Volumes.All() {
		reason := pv.Annotations[wellknown.AnnRetained]
		isByOutrigger := reason != "" && reason != wellknown.RetainedByAdministrator
		isKept := hasLostClaim(pv) && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain && !cluster.IsTrashed(pv)
		if isByOutrigger && isKept {
			f := a.naming(pv).finding(findings.RetainedVolume)
			f.Detail = report.Clean(reason, 64)
			found = append(found, f)
		}
	}
	return found
}

// givenUp adds the Warnings that are there now to those that it has seen. One goes only when it is ignored, or a PV has its handle.
func (a *auditor) givenUp(ctx context.Context, kind findings.Kind, reason string) ([]findings.Finding, error) {
	ignored, err := a.store.ignoreList(ctx)
	if err != nil {
		return nil, err
	}
	pvs, err := a.readPVs(ctx)
	if err != nil {
		return nil, err
	}
	var all []findings.Finding
	has := map[string]bool{}
	add := func(f findings.Finding) {
		isSettled := ignored.Covers(f) || kind == findings.GivenUpVolume && len(pvs.matching(f.Handle)) > 0
		if !has[f.Handle] && !isSettled && len(all) < maxFindings {
			all, has[f.Handle] = append(all, f), true
		}
	}
	for _, f := range a.extras[kind].found {
		add(f)
	}
	err = a.eachWarning(ctx, reason, func(e *corev1.Event) {
		if f, found := givenUpIn(e, kind); found {
			add(f)
		}
	})
	if err != nil {
		return nil, cannotRead("the Warnings "+reason, err)
	}
	return all, nil
}

func (a *auditor) eachWarning(ctx context.Context, reason string, visit func(*corev1.Event)) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	selector := fields.Set{"reason": reason, "source": a.driver.Name + report.SourceSuffix}
	options := metav1.ListOptions{FieldSelector: selector.String(), Limit: maxFindings}
	for {
		page, err := a.cluster.Client.CoreV1().Events(metav1.NamespaceAll).List(ctx, options)
		if err != nil {
			return err
		}
		for i := range page.Items {
			if e := &page.Items[i]; a.cluster.Scope.Node == "" || isFromThisHost(e) {
				visit(e)
			}
		}
		if options.Continue = page.Continue; options.Continue == "" {
			return nil
		}
	}
}

// isFromThisHost keeps each node's auditor to its own backend. A sidecar's identity starts with its host's name.
func isFromThisHost(e *corev1.Event) bool {
	host, err := os.Hostname()
	return err != nil || strings.HasPrefix(e.ReportingInstance, strings.ReplaceAll(host, ".", "-")+"-")
}

// namesGivenUp reads the name, the handle and the claim with which such a Warning starts.
var namesGivenUp = regexp.MustCompile(`(?:^Volume| volume| snapshot) ([^ ,]+)(?: \(handle (.+?)\))?(?: of claim ([^ ,]+))?[ ,]`)

// givenUpIn takes no advice from the Warning: whoever can write to its namespace may have made it.
func givenUpIn(e *corev1.Event, kind findings.Kind) (_ findings.Finding, found bool) {
	parts := namesGivenUp.FindStringSubmatch(e.Message)
	if parts == nil {
		return findings.Finding{}, false
	}
	name, handle, claim := report.Clean(parts[1], 256), report.Clean(parts[2], 256), report.Clean(parts[3], 320)
	f := findings.Finding{Kind: kind, Handle: cmp.Or(handle, name), Claim: claim, FirstSeen: e.CreationTimestamp.UTC()}
	f.Detail = "named " + name
	if handle == "" {
		f.Detail = "that is its name; the handle is not known"
	}
	return f, true
}
