package testdriver

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// appliedError is the error of a call that took effect all the same.
type appliedError struct{ status *status.Status }

func (e appliedError) Error() string              { return e.status.String() }
func (e appliedError) GRPCStatus() *status.Status { return e.status }

// creation is one CreateVolume, inside its transaction.
type creation struct {
	d       *Driver
	s       *state
	request *csi.CreateVolumeRequest
	want    *Volume
	habits  Habit
}

func (c controller) CreateVolume(_ context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	want, err := c.volumeFor(r)
	if err != nil {
		return nil, err
	}
	habits := c.d.habitsFor(r.Parameters)
	if habits.has(AbortedForBusySource) && want.source() != "" {
		if err := c.d.occupySource(want.source()); err != nil {
			return nil, err
		}
	}
	reply := &csi.CreateVolumeResponse{}
	var answer error
	// A create that fails may have changed the state, so its transaction must not fail.
	err = c.d.transact(func(s *state) error {
		reply.Volume, answer = creation{d: c.d, s: s, request: r, want: want, habits: habits}.run()
		return nil
	})
	if err != nil {
		return nil, err
	}
	return reply, answer
}

func (c creation) run() (*csi.Volume, error) {
	c.want.Key = c.key()
	have := c.s.Volumes[c.s.IDByKey[c.want.Key]]
	if err := c.checkBeforeName(have); err != nil {
		return nil, err
	}
	if err := c.checkSource(have); err != nil {
		return nil, err
	}
	if have != nil {
		return c.find(have)
	}
	if err := c.checkRoom(); err != nil {
		return nil, err
	}
	return c.make()
}

// key is what the backend takes for the volume's identity.
func (c creation) key() string {
	switch {
	case c.sharedKey() != "":
		return c.sharedKey()
	case c.habits.has(NamesPerZone):
		return c.nameInZone()
	default:
		return c.want.Name
	}
}

// sharedKey is empty unless other names can find the volume too.
func (c creation) sharedKey() string {
	parameters := c.want.Parameters
	switch {
	case c.want.sharedHandle(c.habits) != "":
		return handleKey(c.want.sharedHandle(c.habits))
	case parameters[paramClaimName] == "":
		return ""
	case parameters[ParamReuse] == "true":
		return "claim " + parameters[paramClaimName]
	case c.habits.has(KeyedOnClaim):
		return "claim " + parameters[paramClaimNamespace] + "/" + parameters[paramClaimName]
	default:
		return ""
	}
}

func handleKey(handle string) string { return "handle " + handle }

func (c creation) nameInZone() string { return fmt.Sprint(c.want.Name, " in ", c.want.Topology) }

// checkBeforeName has the refusals that say nothing about whether the volume exists.
func (c creation) checkBeforeName(have *Volume) error {
	if _, forbidden := c.want.Parameters[ParamForbidden]; forbidden {
		return status.Errorf(codes.PermissionDenied, "the account may not use the parameter %s", ParamForbidden)
	}
	if c.habits.has(RefusesInPassing) {
		switch c.s.count("calls of " + c.want.Name) {
		case 2:
			return status.Error(codes.NotFound, "the pool was not found")
		case 3:
			return status.Error(codes.InvalidArgument, "the pool could not be read")
		}
	}
	if have != nil && c.habits.has(FailsAfterCreating) {
		firstReplay := c.s.count("replays of "+have.ID) == 1
		if firstReplay || c.s.quotaUsedUp() {
			return errQuota()
		}
	}
	return c.checkPool()
}

func (c creation) checkSource(have *Volume) error {
	if have != nil && c.habits.has(NameBeforeSource) {
		return nil
	}
	refusal := c.s.checkSource(c.want)
	if have != nil || status.Code(refusal) != codes.NotFound || !c.habits.has(MakesBeforeNotFound) {
		return refusal
	}
	if _, err := c.make(); err != nil {
		return err
	}
	return appliedError{status.Convert(refusal)}
}

func (c creation) checkRoom() error {
	full := false
	for _, zone := range c.want.Topology {
		full = full || slices.Contains(c.s.Full, zone)
	}
	switch {
	case c.s.quotaUsedUp():
		return errQuota()
	case !full:
		return nil
	case c.startsWorking():
		return status.Error(codes.Aborted, "the volume is still being made")
	case c.habits.has(UnavailableWhenFull):
		return status.Errorf(codes.Unavailable, "%v is out of stock", c.want.Topology)
	default:
		return status.Errorf(codes.ResourceExhausted, "%v has no room", c.want.Topology)
	}
}

func (c creation) startsWorking() bool {
	return c.habits.has(AbortedWhileWorking) && c.s.count("work on "+c.nameInZone()) == 1
}

func (c creation) find(have *Volume) (*csi.Volume, error) {
	if c.isPending(have) {
		return nil, pendingClone().Err()
	}
	if c.sharedKey() != "" {
		have.Bytes = max(have.Bytes, c.want.Bytes)
	} else if what := have.conflict(c.want, c.request); what != "" {
		return nil, status.Errorf(codes.AlreadyExists, "volume %s exists with other %s", c.want.Name, what)
	}
	c.s.IDByName[c.want.Name] = have.ID
	if !slices.Contains(have.Names, c.want.Name) {
		have.Names = append(slices.Clone(have.Names), c.want.Name)
	}
	if have.source() != "" {
		c.s.overwrite(have)
	}
	// A deletion through another handle may have removed the directory.
	if err := c.d.makeData(c.s.directory(have.ID), ""); err != nil {
		return nil, status.Errorf(codes.Internal, "create the volume's directory: %v", err)
	}
	return have.message(), nil
}

func (c creation) make() (*csi.Volume, error) {
	v := c.want
	v.Made = time.Now()
	switch {
	case c.habits.has(ZonalHandles):
		v.ID = "projects/p/zones/a/disks/" + v.Name
	case c.habits.has(NumberedHandles):
		v.ID = fmt.Sprint(c.s.count("numbered handles"), "-", v.Name)
	}
	c.s.locate(v, c.habits)
	if err := c.d.makeData(c.s.directory(v.ID), c.s.directory(v.source())); err != nil {
		return nil, status.Errorf(codes.Internal, "create the volume's directory: %v", err)
	}
	c.s.add(v)
	if v.source() != "" {
		c.s.overwrite(v)
		c.s.copyData(v.source(), v.ID)
	}
	switch {
	case c.habits.has(FailsAfterCreating):
		return nil, appliedError{status.New(codes.Internal, "the disk did not become ready")}
	case c.clonesSlowly():
		return nil, appliedError{pendingClone()}
	case c.startsWorking():
		return nil, appliedError{status.New(codes.Aborted, "the volume is still being made")}
	default:
		return v.message(), nil
	}
}

// expand leaves a placeholder as it is if its value was not sent, so that all such volumes share one directory.
func expand(subDir string, parameters map[string]string) string {
	for placeholder, key := range map[string]string{
		"${pvc.metadata.name}":      paramClaimName,
		"${pvc.metadata.namespace}": paramClaimNamespace,
		"${pv.metadata.name}":       paramPVName,
	} {
		if value := parameters[key]; value != "" {
			subDir = strings.ReplaceAll(subDir, placeholder, value)
		}
	}
	return subDir
}

func errQuota() error {
	return status.Error(codes.ResourceExhausted, "the quota of volumes is used up")
}
