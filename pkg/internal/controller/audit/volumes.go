package audit

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
)

// manyVolumes is the number of PVs from which a list without any of them is taken for the list's fault.
const manyVolumes = 10

// volumePass is the half of a pass that is about volumes.
type volumePass struct {
	*auditor
	tally  *tally
	named  *named
	roll   *roll
	doubts []doubt
	// anyHandleOn has, by node ID, the attached volumes that an entry of any handle can be.
	anyHandleOn map[string][]*expected
	// lookAlikes wait for the end of the list, which may have a better match.
	lookAlikes []listedVolume
	// contested wait for it too. Each has its PVs, and resembles others that have no entry yet.
	contested []matchedVolume

	// These count listed volumes: those that a PV names, the machines' own, and those whose nodes cannot be told apart.
	matched, machineDisks, unclear int
}

type listedVolume struct {
	*csi.Volume
	nodeIDs []string
}

type matchedVolume struct {
	listed listedVolume
	known  *namedVolume
}

func (a *auditor) compareVolumes(ctx context.Context, t *tally) (err error) {
	p := &volumePass{auditor: a, tally: t, anyHandleOn: map[string][]*expected{}}
	p.roll = newRoll(t, "volumes", findings.MissingVolume, findings.UnnamedVolume)
	p.roll.listsOnlyAttached = a.lists.OmitsDetached
	if p.named, err = a.readNamed(ctx); err != nil {
		return err
	}
	for _, volumes := range p.named.volumes {
		for _, v := range volumes {
			p.expect(v)
		}
	}
	err = a.driver.EachVolume(ctx, a.pageSize, p.visit)
	if err != nil && !errors.Is(err, driver.ErrUnmarkedEnd) {
		return err
	}
	// A refused token is the end only from a driver that ends no list in another way.
	a.report.MarksEnd = a.report.MarksEnd || err == nil
	isWhole := err == nil || !a.report.MarksEnd
	p.pairLookAlikes()
	p.compareContested()
	if err := p.forgetChangedStates(ctx); err != nil {
		return err
	}
	p.addNotes()
	p.roll.judge(ctx, p.question(), isWhole && !p.lacksAll())
	t.confirm(ctx, p.doubts)
	return ctx.Err()
}

func (p *volumePass) expect(v *namedVolume) {
	if len(v.pvs) == 0 {
		return
	}
	pv, state := v.pvs[0], p.stateOf(v)
	_, isComparable := place.ComparableHandle(p.driver.Name, v.handle)
	v.expected = &expected{
		Finding: pv.finding(findings.Unlisted), state: state, mayBeGone: v.isLeaving(), mayHaveAnyHandle: !isComparable,
		isNeverListed: p.lists.OmitsInTree && pv.isInTree || p.lists.OmitsDetached && len(v.nodeIDs) == 0 && state == findings.Detached,
	}
	p.roll.add(v.expected)
	if !isComparable {
		for _, nodeID := range v.nodeIDs {
			p.anyHandleOn[nodeID] = append(p.anyHandleOn[nodeID], v.expected)
		}
	}
}

// visit reports whether an entry is new to this list.
func (p *volumePass) visit(entry *csi.ListVolumesResponse_Entry) bool {
	listed := listedVolume{entry.GetVolume(), driver.NodeIDsOf(entry)}
	if listed.GetVolumeId() == "" || !p.tally.list(p.keys.of(listed.GetVolumeId())) {
		return false
	}
	switch known := p.named.matching(listed.GetVolumeId()); {
	case len(known) > 0:
		p.compareNamed(listed, known)
	case len(p.candidatesFor(listed)) > 0:
		p.lookAlikes = append(p.lookAlikes, listed)
	default:
		p.findUnnamed(listed)
	}
	return true
}

func (p *volumePass) candidatesFor(listed listedVolume) []*expected {
	candidates := p.roll.lookAlikes(listed.GetVolumeId())
	for _, nodeID := range listed.nodeIDs {
		candidates = append(candidates, p.anyHandleOn[nodeID]...)
	}
	return candidates
}

func (p *volumePass) pairLookAlikes() {
	for _, listed := range p.lookAlikes {
		if twin := p.roll.pair(findings.Finding{Handle: listed.GetVolumeId()}, p.candidatesFor(listed)); twin != nil {
			p.compareNamed(listed, p.named.matching(twin.Handle))
		} else {
			p.findUnnamed(listed)
		}
	}
}

// compareNamed takes all spellings of a volume together.
func (p *volumePass) compareNamed(listed listedVolume, spellings []*namedVolume) {
	all := &namedVolume{}
	for _, v := range spellings {
		all.pvs, all.nodeIDs = append(all.pvs, v.pvs...), append(all.nodeIDs, v.nodeIDs...)
		if v.expected == nil {
			continue
		}
		v.expected.listedAs = listed.GetVolumeId()
		if len(listed.nodeIDs) > 0 {
			v.expected.state &^= findings.Detached // the backend does not think so
		}
	}
	if len(all.pvs) == 0 {
		return
	}
	slices.SortFunc(all.pvs, byName)
	p.matched++
	p.findOtherSize(all, listed.GetCapacityBytes())
	if len(p.unlistedLookAlikes(listed)) > 0 {
		p.contested = append(p.contested, matchedVolume{listed, all})
	} else {
		p.findStrayPublications(all, listed)
	}
}

func (p *volumePass) unlistedLookAlikes(listed listedVolume) (found []*expected) {
	for _, e := range p.roll.lookAlikes(listed.GetVolumeId()) {
		if e.listedAs == "" && !slices.Contains(found, e) {
			found = append(found, e)
		}
	}
	return found
}

// compareContested counts the attachments of the PVs that have no entry, and may have the same volume as one that has.
func (p *volumePass) compareContested() {
	var pairs int
	var example string
	for _, c := range p.contested {
		for _, e := range p.unlistedLookAlikes(c.listed) {
			c.known.nodeIDs = append(c.known.nodeIDs, p.named.volume(e.Handle).nodeIDs...)
			if p.roll.doubtAbsence(e); e.mayBeListed {
				e.Detail = "it and PV " + c.known.pvs[0].name + " may be one volume"
				pairs, example = pairs+1, e.Object+" and "+c.known.pvs[0].name
			}
		}
		p.findStrayPublications(c.known, c.listed)
	}
	if pairs > 0 {
		p.tally.note("%d pairs of PVs have handles that look alike and may be one volume, such as %s. "+
			"Deleting either could erase the other's data: set both to Retain, and check in the backend", pairs, example)
	}
}

func (p *volumePass) findUnnamed(listed listedVolume) {
	if p.lists.IsMachineDisk(listed.GetVolumeId(), listed.nodeIDs) {
		p.machineDisks++
		return
	}
	f := findings.Finding{
		Kind: findings.UnnamedVolume, Handle: listed.GetVolumeId(), Bytes: listed.GetCapacityBytes(),
		NodeIDs: listed.nodeIDs, Context: listed.GetVolumeContext(),
	}
	if !p.tally.agree(&f) {
		return
	}
	// A list has no names, so any record that is older than the volume's first sighting may be this volume's.
	if since := p.named.creatingSince; !since.IsZero() && !f.FirstSeen.Before(since) && !p.tally.wasReported(f) {
		p.tally.section.Undecided++
		return
	}
	for _, place := range listed.GetAccessibleTopology() {
		f.Topology = append(f.Topology, place.GetSegments())
	}
	p.tally.add(f)
}

func (p *volumePass) findOtherSize(known *namedVolume, bytes int64) {
	hasThatSize := func(pv namingPV) bool { return pv.capacity == bytes }
	pv := known.pvs[0]
	if bytes <= 0 || known.isLeaving() || slices.ContainsFunc(known.pvs, hasThatSize) {
		return
	}
	f := pv.finding(findings.SizeDiffers)
	f.Bytes, f.Capacity = bytes, pv.capacity
	if p.tally.agree(&f) {
		p.doubts = append(p.doubts, doubt{f, func(ctx context.Context) (bool, error) { return p.isNotGrowing(ctx, pv) }})
	}
}

// isNotGrowing reports whether no expansion explains a size: the driver grows a volume before its PV says so.
func (p *volumePass) isNotGrowing(ctx context.Context, pv namingPV) (bool, error) {
	if pv.claim.Name == "" {
		return true, nil
	}
	claim, err := p.cluster.Client.CoreV1().PersistentVolumeClaims(pv.claim.Namespace).Get(ctx, pv.claim.Name, metav1.GetOptions{})
	if err != nil || claim.Spec.VolumeName != pv.name {
		return true, cluster.IgnoreNotFound(err)
	}
	return max(claim.Spec.Resources.Requests.Storage().Value(), claim.Status.AllocatedResources.Storage().Value()) <= pv.capacity, nil
}

// straysAmong returns the listed nodes that no attachment explains. If an attachment's node is not among the listed ones, it may
// be any of them in another spelling: then there are none, and it is unclear if there are more nodes than attachments.
func straysAmong(listed, attached []string) (strays []string, isUnclear bool) {
	isAmong := func(all []string) func(string) bool {
		return func(id string) bool {
			return slices.ContainsFunc(all, func(other string) bool { return place.Resembles(id, other) })
		}
	}
	if unlisted := slices.DeleteFunc(slices.Clone(attached), isAmong(listed)); len(unlisted) > 0 {
		return nil, len(listed) > len(attached)
	}
	return slices.DeleteFunc(slices.Clone(listed), isAmong(attached)), false
}

func (p *volumePass) findStrayPublications(known *namedVolume, listed listedVolume) {
	if able := p.driver.Capabilities; !able.Publish || !able.ListPublished {
		return
	}
	strays, isUnclear := straysAmong(listed.nodeIDs, known.nodeIDs)
	if isUnclear {
		p.unclear++
	}
	for _, nodeID := range strays {
		f := known.pvs[0].finding(findings.StrayPublication)
		f.Bytes, f.NodeIDs = listed.GetCapacityBytes(), []string{nodeID}
		// An attachment may have been made during the list.
		hasNoNewAttachment := func(context.Context) (bool, error) {
			return len(p.cluster.AttachmentsOf(f.Handle)) <= len(known.nodeIDs), nil
		}
		if p.tally.agree(&f) {
			p.doubts = append(p.doubts, doubt{f, hasNoNewAttachment})
		}
	}
}

// forgetChangedStates leaves a state of attachment only to the volumes that had it both before and after the list.
func (p *volumePass) forgetChangedStates(ctx context.Context) error {
	if err := p.cluster.Attachments.WaitCurrent(ctx, time.Now()); err != nil {
		return cannotRead("the attachments", err)
	}
	for _, e := range p.roll.all {
		v := p.named.volume(e.Handle)
		e.state &= p.stateOf(v)
		// The backend may be ahead of the attachment, so this entry does not show that it lists detached volumes.
		if e.listedAs != "" && len(v.nodeIDs)+len(p.cluster.AttachmentsOf(v.handle)) > 0 {
			e.state &^= findings.Detached
		}
	}
	return nil
}

func (p *volumePass) lacksAll() bool {
	return p.matched == 0 && len(p.roll.all) >= manyVolumes && !p.lists.OmitsDetached
}

func (p *volumePass) addNotes() {
	if p.lacksAll() {
		p.tally.note("the list has none of this cluster's %d volumes. Handles may be spelt in two ways, so what is not named may be in use",
			len(p.roll.all))
	}
	if p.machineDisks > 0 {
		p.tally.note("%d attached volumes without a PV are left out, since machines run on such disks", p.machineDisks)
	}
	if p.unclear > 0 {
		p.tally.note("%d volumes are published to more nodes than they have attachments, and the list's IDs do not tell which", p.unclear)
	}
}

func (p *volumePass) question() question {
	find := p.driver.FindVolume
	switch {
	case p.lists.ValidatesExistence:
		find = p.driver.ValidateVolume
	case !p.driver.Capabilities.GetVolume:
		return nil
	}
	return func(ctx context.Context, handle string) (answer, error) {
		err := find(ctx, handle)
		return answerOf(err), err
	}
}
