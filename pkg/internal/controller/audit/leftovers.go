package audit

import (
	"cmp"
	"context"
	"os"
	"slices"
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

// givenUp adds the Warnings that are there now to those that it has seen. One goes only when it is ignored, or an object has its handle.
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
	indexOf := map[string]int{}
	add := func(f findings.Finding) {
		isSettled := ignored.Covers(f) || kind == findings.GivenUpVolume && len(pvs.matching(f.Handle)) > 0
		if i, has := indexOf[f.Handle]; has {
			all[i].MayBeShared = all[i].MayBeShared || f.MayBeShared
		} else if !isSettled && len(all) < maxFindings {
			indexOf[f.Handle], all = len(all), append(all, f)
		}
	}
	for _, f := range a.extras[kind].found {
		add(f)
	}
	err = a.eachWarning(ctx, reason, func(e *corev1.Event) {
		if g, found := report.GivenUpIn(e); found {
			add(findings.Finding{
				Kind: kind, Handle: cmp.Or(g.Handle, g.Name), Name: g.Name, Object: g.Content, Claim: g.Claim,
				MayBeShared: g.MayBeShared, FirstSeen: e.CreationTimestamp.UTC(),
			})
		}
	})
	if err != nil {
		return nil, cannotRead("the Warnings "+reason, err)
	}
	if kind == findings.GivenUpSnapshot {
		return a.describeSnapshots(ctx, all), nil
	}
	for i, f := range all {
		all[i].Detail = detailOfGivenUp(f, a.useOfVolume(f))
	}
	return all, nil
}

// useOfVolume names a PV whose volume could be taken for one that was given up, or is "".
func (a *auditor) useOfVolume(f findings.Finding) string {
	pv := a.cluster.Volumes.Get(f.Name)
	if pv == nil {
		return ""
	}
	return "PV " + pv.Name + " is in use under that name: keep its volume " + report.Clean(a.cluster.Scope.Handle(pv), 256)
}

// describeSnapshots drops those whose handles the cluster names. It keeps all if it cannot tell, since their Warnings expire.
func (a *auditor) describeSnapshots(ctx context.Context, all []findings.Finding) []findings.Finding {
	if len(all) == 0 {
		return nil
	}
	c, err := a.readContents(ctx)
	if err == nil {
		all = slices.DeleteFunc(all, func(f findings.Finding) bool {
			e := c.expected[f.Handle]
			return c.named[f.Handle] || e != nil && c.wanted[e.Object]
		})
	}
	for i, f := range all {
		var use string
		switch {
		case err != nil:
			use = "the contents cannot be read, and one may be using it"
		case c.wanted[f.Object]:
			use = "content " + f.Object + " is in use under that name: keep its snapshot"
		}
		all[i].Detail = detailOfGivenUp(f, use)
	}
	return all
}

// detailOfGivenUp takes no words from the Warning, and always has a caution: whoever can write to its namespace may have made it.
func detailOfGivenUp(f findings.Finding, use string) string {
	caution := "it may hold data"
	if f.MayBeShared {
		caution = "deleting it could erase another's data"
	}
	var name string
	switch {
	case f.Name == f.Handle:
		name = "that is its name, not its handle"
		use = cmp.Or(use, "keep any whose handle this cluster names")
	case f.Name != "":
		name = "named " + f.Name
	}
	return strings.Join(slices.DeleteFunc([]string{name, use, caution}, func(part string) bool { return part == "" }), "; ")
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
