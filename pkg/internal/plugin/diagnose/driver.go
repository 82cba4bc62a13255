package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Leader is the state of one role's Lease.
type Leader struct {
	Role      string `json:"role"`
	Namespace string `json:"namespace"`
	Lease     string `json:"lease"`
	Holder    string `json:"holder"`
	// Sidecar is Outrigger or Upstream, or empty with no holder.
	Sidecar string    `json:"sidecar,omitempty"`
	Live    bool      `json:"live"`
	Renewed time.Time `json:"renewed,omitzero"`
	// State says the same in words.
	State string `json:"state"`
}

// The values of Leader.Sidecar.
const (
	Outrigger = "Outrigger"
	Upstream  = "upstream"
)

// outriggerMark follows the pod's name in an Outrigger's identity.
const outriggerMark = "-outrigger-"

// Leaders returns the state of a role's Lease in each namespace that has one. That of csi-sidecars counts while it is held.
func (s *ClusterState) Leaders(role, driver string) (all []Leader) {
	spec, _ := roles.All().Named(role)
	isCombinable := spec.Upstream != nil && !spec.Upstream.NotCombined
	name, combined := spec.Lease(driver), wellknown.CombinedLeaseName(driver)
	for i := range s.Leases {
		switch lease := &s.Leases[i]; {
		case lease.Name == name:
			all = append(all, s.readLease(role, lease))
		case lease.Name == combined && isCombinable && s.readLease(role, lease).Live:
			all = append(all, s.readLease(role, lease))
		}
	}
	return all
}

// leader returns nil if the role has no Lease, which is normal without election.
func (v *view) leader(role, driver string) (best *Leader) {
	// An earlier installation may have left its Lease in another namespace.
	for _, l := range v.Leaders(role, driver) {
		if best == nil || !best.Live && (l.Live || l.Renewed.After(best.Renewed)) {
			best = &l
		}
	}
	return best
}

func (s *ClusterState) readLease(role string, lease *coordinationv1.Lease) Leader {
	l := Leader{
		Role:      role,
		Namespace: lease.Namespace,
		Lease:     lease.Name,
		Holder:    ptr.Deref(lease.Spec.HolderIdentity, ""),
		Renewed:   lease.CreationTimestamp.Time,
	}
	if lease.Spec.RenewTime != nil {
		l.Renewed = lease.Spec.RenewTime.Time
	}
	if l.Holder == "" {
		l.State = "released " + s.age(l.Renewed) + " ago"
		return l
	}
	l.Sidecar = Upstream
	if strings.Contains(l.Holder, outriggerMark) {
		l.Sidecar = Outrigger
	}
	l.Live = s.Now.Sub(l.Renewed) <= time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second
	l.State = fmt.Sprintf("held by %s (%s)", l.Holder, l.Sidecar)
	if !l.Live {
		l.State = fmt.Sprintf("expired, last renewed %s ago by %s (%s)", s.age(l.Renewed), l.Holder, l.Sidecar)
	}
	return l
}

// controller reports what keeps a role from working at all, and whether there is such a thing.
// Said is the role's latest word on the object in question.
func (w *walk) controller(role, driver string, said statement) (down bool) {
	l := w.leader(role, driver)
	if l != nil {
		w.step("lease", l.Namespace+"/"+l.Lease, "%s", l.State)
	}
	if said.cause == wellknown.CauseDriverDown {
		fix := readDriverLog.with()
		if said.advises {
			fix = advice{}
		}
		w.find(Stuck, "DriverDown", fmt.Sprintf("The driver %s is down. Its sidecar says: %s", driver, sentence(said.text)), fix)
		return true
	}
	// A sidecar that has spoken since its Lease lapsed runs without election.
	if l == nil || !l.Live && said.at.After(l.Renewed.Add(patience)) {
		return false
	}
	if w.brokenLeaderPod(l, driver) {
		return true
	}
	if !l.Live {
		w.find(Stuck, "NoLeader", fmt.Sprintf("No %s of %s is at work: its Lease is %s.", role, driver, l.State),
			findController.with(l.Namespace))
	}
	return !l.Live
}

// brokenLeaderPod finds a crashing container in the holder's pod: upstream's sidecars exit with their driver, and say nothing.
func (w *walk) brokenLeaderPod(l *Leader, driver string) bool {
	if l.Holder == "" || l.Live {
		return false
	}
	ref := Ref{Pods, l.Namespace, l.Holder}
	if i := strings.LastIndex(l.Holder, outriggerMark); i >= 0 {
		ref.Name = l.Holder[:i]
	}
	pod, _ := lookUp(w.view, w.pods, ref, ref)
	if pod == nil {
		return false
	}
	var broken []string
	for _, c := range pod.Status.ContainerStatuses {
		if c.State.Waiting != nil {
			broken = append(broken, c.Name+" is in "+c.State.Waiting.Reason)
		} else if c.State.Terminated != nil {
			broken = append(broken, fmt.Sprintf("%s exited with %d", c.Name, c.State.Terminated.ExitCode))
		}
	}
	if len(broken) > 0 {
		w.find(Stuck, "DriverDown", fmt.Sprintf("The controller of %s is down: in its pod %s, %s.", driver, pod.Name, strings.Join(broken, ", ")),
			readCrashLog.with(pod.Namespace, pod.Name))
	}
	return len(broken) > 0
}

// Rival returns the latest event in which a driver's Outrigger tells of another process at its work, or nil.
func Rival(events []corev1.Event, driver string) (latest *corev1.Event) {
	for i, e := range events {
		isItsWord := e.Reason == wellknown.ReasonRivalDetected && e.Source.Component == driver+report.SourceSuffix
		if isItsWord && when(&e).After(when(latest)) {
			latest = &events[i]
		}
	}
	return latest
}

func (w *walk) rival(driver string) {
	if e := Rival(w.Events, driver); e != nil {
		w.find(Stuck, "Rival", sentence(e.Message), findRival.with(driver))
	}
}

// NamedDrivers returns those that have a CSIDriver or a journal.
func (s *ClusterState) NamedDrivers() sets.Set[string] {
	drivers := sets.New[string]()
	for _, d := range s.CSIDrivers {
		drivers.Insert(d.Name)
	}
	for _, j := range s.Journals {
		drivers.Insert(j.Driver)
	}
	return drivers
}

// nearest returns the candidate that a name is most likely a slip for, or "".
func nearest(name string, candidates []string) string {
	best, limit := "", min(3, max(1, len(name)/3))
	for _, candidate := range slices.Backward(slices.Sorted(slices.Values(candidates))) {
		d := levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(candidate))
		if d <= limit ||
			swapped(name, candidate) && best == "" {
			best, limit = candidate, min(d, limit)
		}
	}
	return best
}

// swapped reports whether two names differ only in the order of two neighbouring letters.
func swapped(a, b string) bool {
	for i := 1; i < len(a); i++ {
		if a[:i-1]+a[i:i+1]+a[i-1:i]+a[i+1:] == b {
			return true
		}
	}
	return false
}

// missingSecret reports a Secret that is known not to exist.
func (w *walk) missingSecret(ref *corev1.SecretReference, purpose string) bool {
	if ref == nil || ref.Name == "" || ref.Namespace == "" || !w.missing(Ref{Secrets, ref.Namespace, ref.Name}) {
		return false
	}
	w.find(
		Stuck,
		"SecretMissing",
		fmt.Sprintf("The Secret %s/%s, which the driver needs to %s, does not exist.", ref.Namespace, ref.Name, purpose),
		createSecret.with(ref.Name, ref.Namespace),
	)
	return true
}

// unusableNode reports a node that is gone or lacks the driver.
func (w *walk) unusableNode(name, driver string) bool {
	if w.node(name) == nil && w.missing(Ref{Kind: Nodes, Name: name}) {
		w.find(Stuck, "NodeMissing", fmt.Sprintf("The node %s does not exist.", name), reschedulePod.with())
		return true
	}
	if !w.read(CSINodes) || slices.Contains(w.registered[name], driver) {
		return false
	}
	w.find(Stuck, "DriverNotOnNode", fmt.Sprintf("The driver %s is not registered on node %s.", driver, name), checkNodePlugin.with(name))
	return true
}

func (w *walk) node(name string) *corev1.Node {
	node, _ := lookUp(w.view, w.nodes, name, Ref{Kind: Nodes, Name: name})
	if node != nil && cluster.IsReady(node) {
		w.step("node", name, "Ready")
	} else if node != nil {
		w.step("node", name, "NotReady")
	}
	return node
}

// records adds the matching records to the path, and counts them.
func (w *walk) records(match func(Record) bool) (count int) {
	for _, j := range w.Journals {
		for _, r := range j.Records {
			if match(r) {
				w.step("journal", j.Namespace+"/"+j.Name, "record %s, open for %s", r.Volume, w.age(r.Opened))
				count++
			}
		}
	}
	return count
}

func (w *walk) damagedJournal(driver string) (damaged bool) {
	for _, j := range w.Journals {
		if j.Driver == driver && j.Damage != "" {
			w.find(
				Stuck,
				"JournalUnreadable",
				fmt.Sprintf("%s %s/%s: %s", j.Kind, j.Namespace, j.Name, sentence(j.Damage)),
				mendJournal.with().or(deleteJournal, strings.ToLower(j.Kind), j.Name, j.Namespace),
			)
			damaged = true
		}
	}
	return damaged
}
