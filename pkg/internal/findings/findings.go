// Package findings is the audit's report: what the auditor stores in a ConfigMap, and the plugin reads.
package findings

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Kind is a kind of finding.
type Kind string

// The kinds.
const (
	// MissingVolume: The backend does not have a PV's volume. Restore it from a backup.
	MissingVolume Kind = "MissingVolume"
	// MissingSnapshot: The backend does not have a content's snapshot.
	MissingSnapshot Kind = "MissingSnapshot"
	// StrayPublication: A volume of this cluster is attached to a node that no VolumeAttachment explains. Detach it, unless another
	// cluster uses it.
	StrayPublication Kind = "StrayPublication"
	// SizeDiffers: A volume's size is not its PV's. Correct the PV.
	SizeDiffers Kind = "SizeDiffers"
	// UnnamedVolume: No PV here has this volume's handle. Find its owner, then adopt or ignore it.
	UnnamedVolume Kind = "UnnamedVolume"
	// UnnamedSnapshot: No content here has this snapshot's handle. Find its owner, or ignore it.
	UnnamedSnapshot Kind = "UnnamedSnapshot"
	// Unlisted: The driver's list lacks a volume or a snapshot, which does not prove that it is gone.
	Unlisted Kind = "Unlisted"
	// UnhealthyVolume: The driver reports a problem with the volume.
	UnhealthyVolume Kind = "UnhealthyVolume"
	// GivenUpVolume: Outrigger gave up a volume that may exist, and the driver cannot list it. Look in the backend, then ignore it.
	GivenUpVolume Kind = "GivenUpVolume"
	// GivenUpSnapshot: Outrigger gave up a snapshot that may exist, and the driver cannot list it. Look in the backend, then ignore it.
	GivenUpSnapshot Kind = "GivenUpSnapshot"
	// RetainedVolume: Outrigger kept the volume. It is shown where no list can show a leak. Run `kubectl outrigger explain` on its PV.
	RetainedVolume Kind = "RetainedVolume"
)

// Kinds returns them all, the most urgent first.
func Kinds() []Kind {
	return []Kind{
		MissingVolume, MissingSnapshot, GivenUpVolume, GivenUpSnapshot, UnhealthyVolume, StrayPublication, SizeDiffers,
		UnnamedVolume, UnnamedSnapshot, RetainedVolume, Unlisted,
	}
}

// IsMissing reports whether a kind says that data is gone.
func (k Kind) IsMissing() bool { return k == MissingVolume || k == MissingSnapshot }

// IsProblem is false for what a healthy cluster can have.
func (k Kind) IsProblem() bool { return k != Unlisted && k != RetainedVolume }

// CanBeIgnored is false for what is about the data of this cluster's objects.
func (k Kind) CanBeIgnored() bool {
	return slices.Contains([]Kind{UnnamedVolume, UnnamedSnapshot, StrayPublication, GivenUpVolume, GivenUpSnapshot}, k)
}

// Proof is why something counts as missing.
type Proof string

// The proofs.
const (
	// ProofNotFound is the driver's answer when it is asked for that very handle.
	ProofNotFound Proof = "NotFound"
	// ProofEarlierList is a list that had it in the same state of attachment.
	ProofEarlierList Proof = "EarlierList"
)

// Words returns a clause that gives the proof.
func (p Proof) Words() string {
	switch p {
	case ProofNotFound:
		return "the driver does not find it"
	case ProofEarlierList:
		return "an earlier list had it"
	default:
		return string(p)
	}
}

// Report and all that it holds are a stored format.
type Report struct {
	Driver string `json:"driver"`
	// Node is set under --node-deployment.
	Node string `json:"node,omitempty"`
	// Tried is when the latest pass ended.
	Tried     time.Time `json:"tried"`
	Volumes   Section   `json:"volumes"`
	Snapshots Section   `json:"snapshots,omitzero"`

	// MarksEnd says that a list of volumes has ended as CSI asks, without a token. It is stored beside the report, as the sightings are.
	MarksEnd bool `json:"-"`
}

// Section is the part about volumes or about snapshots.
type Section struct {
	// Unsupported says why the driver cannot be asked.
	Unsupported string `json:"unsupported,omitempty"`
	// Failure says why the latest pass concluded nothing. The rest is then from an earlier pass, if any.
	Failure  string    `json:"failure,omitempty"`
	Compared time.Time `json:"compared,omitzero"`

	Listed  int `json:"listed"`
	Ignored int `json:"ignored"`
	// Undecided counts the differences that one pass alone has seen, or that could not be confirmed.
	Undecided int `json:"undecided"`
	// Notes qualify the findings.
	Notes []string `json:"notes,omitempty"`

	// Totals cover all findings. Omitted counts those among them that did not fit into Findings.
	Totals   map[Kind]Total `json:"totals,omitempty"`
	Findings []Finding      `json:"findings,omitempty"`
	Omitted  int            `json:"omitted"`

	// Sightings are stored beside the report.
	Sightings Sightings `json:"-"`
}

// Total adds up the findings of one kind.
type Total struct {
	Count int   `json:"count"`
	Bytes int64 `json:"bytes"`
}

// Finding is one difference between the backend and the cluster.
type Finding struct {
	Kind   Kind   `json:"kind"`
	Handle string `json:"handle"`
	// Bytes is the backend's size, or for what is missing the object's. Zero means unknown.
	Bytes     int64     `json:"bytes"`
	FirstSeen time.Time `json:"firstSeen"`

	// Object is the PV or the VolumeSnapshotContent, and Claim the claim or the VolumeSnapshot as "namespace/name".
	Object string `json:"object,omitempty"`
	Claim  string `json:"claim,omitempty"`
	// Capacity is the PV's, if it differs.
	Capacity int64 `json:"capacity,omitempty"`
	// NodeIDs are where the volume is published. A stray publication has one.
	NodeIDs []string `json:"nodeIDs,omitempty"`
	// Source is the handle of an unnamed snapshot's volume.
	Source string `json:"source,omitempty"`
	// HasOwnSource says that this cluster names that volume.
	HasOwnSource bool `json:"hasOwnSource,omitempty"`
	// Proof is that of something missing. Older releases stored none.
	Proof Proof `json:"proof,omitempty"`
	// Detail says why a volume is unhealthy or retained, or what to heed about it.
	Detail string `json:"detail,omitempty"`
	// Name is that under which it was given up, and MayBeShared says that to delete it could erase what something else needs.
	Name        string `json:"name,omitempty"`
	MayBeShared bool   `json:"mayBeShared,omitempty"`
	// Context and Topology are what a PV for an unnamed volume needs.
	Context  map[string]string   `json:"context,omitempty"`
	Topology []map[string]string `json:"topology,omitempty"`
}

// The keys of the ConfigMap. The auditor never writes IgnoreKey.
const (
	formatKey = "format"
	reportKey = "report.json"
	IgnoreKey = "ignore"

	volumeSightingsKey   = "volumes.seen"
	snapshotSightingsKey = "snapshots.seen"
	marksEndKey          = "volumes.end-marked"

	format1 = "1"
)

// Write puts a report into a ConfigMap.
func Write(cm *corev1.ConfigMap, report Report) error {
	encoded, err := json.Marshal(report)
	if cm.Data == nil {
		cm.Data = map[string]string{}
	}
	cm.Data[formatKey], cm.Data[reportKey] = format1, string(encoded)
	delete(cm.Data, marksEndKey)
	if report.MarksEnd {
		cm.Data[marksEndKey] = "true"
	}
	if cm.BinaryData == nil {
		cm.BinaryData = map[string][]byte{}
	}
	for key, s := range map[string]Sightings{volumeSightingsKey: report.Volumes.Sightings, snapshotSightingsKey: report.Snapshots.Sightings} {
		delete(cm.BinaryData, key)
		if s != nil {
			cm.BinaryData[key] = s.encode()
		}
	}
	return err
}

// Read returns a ConfigMap's report.
func Read(cm *corev1.ConfigMap) (report Report, _ error) {
	if format := cm.Data[formatKey]; format != format1 {
		return Report{}, fmt.Errorf("the report in ConfigMap %s/%s has the format %.20q, and this release knows only %q",
			cm.Namespace, cm.Name, format, format1)
	}
	if err := json.Unmarshal([]byte(cm.Data[reportKey]), &report); err != nil {
		return Report{}, fmt.Errorf("the report in ConfigMap %s/%s is damaged, until the next pass replaces it: %w", cm.Namespace, cm.Name, err)
	}
	report.MarksEnd = cm.Data[marksEndKey] == "true"
	report.Volumes.Sightings = readSightings(cm.BinaryData, volumeSightingsKey)
	report.Snapshots.Sightings = readSightings(cm.BinaryData, snapshotSightingsKey)
	return report, nil
}

// MaxIgnoreList is the room that a report leaves for the list under IgnoreKey.
const MaxIgnoreList = 128 << 10

// IgnoreList holds the handles that an administrator knows to belong elsewhere.
type IgnoreList struct {
	handles  map[string]bool
	prefixes []string
}

// ParseIgnoreList reads one handle a line. A * at its end makes it a prefix.
func ParseIgnoreList(text string) IgnoreList {
	list := IgnoreList{handles: map[string]bool{}}
	for line := range strings.Lines(text) {
		if entry, isPrefix := strings.CutSuffix(strings.TrimSpace(line), "*"); isPrefix {
			list.prefixes = append(list.prefixes, entry)
		} else if entry != "" {
			list.handles[entry] = true
		}
	}
	return list
}

// Covers reports whether a finding is to be left out. The snapshots of an ignored volume are too.
func (l IgnoreList) Covers(f Finding) bool {
	return f.Kind.CanBeIgnored() && (l.has(f.Handle) || f.Source != "" && l.has(f.Source))
}

func (l IgnoreList) has(handle string) bool {
	return l.handles[handle] || slices.ContainsFunc(l.prefixes, func(prefix string) bool { return strings.HasPrefix(handle, prefix) })
}

// Without returns the section as the next pass will write it, as far as its stored findings tell.
func (s Section) Without(ignored IgnoreList) Section {
	all := s.Findings
	s.Findings, s.Totals = nil, maps.Clone(s.Totals)
	for _, f := range all {
		if !ignored.Covers(f) {
			s.Findings = append(s.Findings, f)
			continue
		}
		s.Ignored++
		if total := s.Totals[f.Kind]; total.Count > 1 {
			s.Totals[f.Kind] = Total{total.Count - 1, total.Bytes - f.Bytes}
		} else {
			delete(s.Totals, f.Kind)
		}
	}
	return s
}
