package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// caller makes a kind's requests, and gets each its Secret and its slot.
type caller struct {
	env     *role.Env
	kind    *kind
	backend backend
}

// wakeOnClass has a change of the class retry a request that failed.
func wakeOnClass(err error, classChanged queue.Poll) error {
	if classChanged.Ready == nil || !queue.IsFailure(err) && call.OutcomeOf(err) == call.NotSent {
		return err
	}
	return queue.Retry(err).Poll(classChanged)
}

// plan returns the request that a content's class gives now, and the poll of that class, which is not always watched.
func (cl *caller) plan(ctx context.Context, c *content) (_ *request, classChanged queue.Poll, _ error) {
	switch {
	case c.class == "":
		return nil, classChanged, mistake{fmt.Errorf("the content names no %sClass", c.names.kind)}
	case c.snapshot.UID == "":
		cause := fmt.Errorf("the content does not have the UID of its %s, from which the snapshot is named", c.names.kind)
		return nil, classChanged, mistake{cause}
	}
	class, classChanged, err := cl.readClass(ctx, c)
	if err != nil {
		return nil, classChanged, err
	}
	parameters, err := translate.SnapshotParameters(class.Parameters)
	if err != nil {
		return nil, classChanged, classMistake(c, err).Poll(classChanged)
	}
	maps.DeleteFunc(parameters, func(key, _ string) bool { return translate.IsOwnKey(key) })
	if _, hasPeriod, _ := translate.ClassSnapshotPeriod(class); hasPeriod && c.names.isGroup {
		message := wellknown.ClassDeleteAfter + " has no effect on a group, which is deleted at once. To keep it, use the policy Retain."
		cl.env.Report.Events.Warning(c.objects()[0], c.names.reasonPrefix+wellknown.ReasonSnapshotTrashFailed, message)
	}
	if cl.env.Tuning.ExtraMetadata {
		maps.Copy(parameters, translate.SnapshotMetadata(c.names.word, c.snapshot, c.Name))
	}
	return &request{UID: c.UID, Name: cl.kind.naming.nameOf(c), Parameters: parameters}, classChanged, nil
}

// prepareRepeat is prepare for a request that has been sent before.
func (cl *caller) prepareRepeat(ctx context.Context, c *content) (r *request, prepared *call.Call, release func(), err error) {
	// None is stored if upstream made the first call, or if snapshot-controller has erased the annotations.
	if r = c.frozen(); r == nil {
		if r, _, err = cl.plan(ctx, c); err != nil {
			return nil, nil, nil, err
		}
	}
	prepared, release, err = cl.prepare(ctx, c, driver.OpSnapshot, c.secret())
	return r, prepared, release, err
}

func classMistake(c *content, cause error) *queue.Requeue {
	return queue.Retry(mistake{fmt.Errorf("%sClass %s: %w", c.names.kind, c.class, cause)}).
		WithHint("Correct the class; the work resumes at once")
}

// readClass also returns the poll for a change of the class.
func (cl *caller) readClass(ctx context.Context, c *content) (*class, queue.Poll, error) {
	name := c.class // a patch replaces c, and the poll outlives that
	class, err := cl.kind.getClass(ctx, name)
	version := ""
	if err == nil {
		version = class.ResourceVersion
	}
	poll := queue.Poll{Topic: "class/" + name + "/" + version, Ready: func(ctx context.Context) bool {
		now, err := cl.kind.getClass(ctx, name)
		return err == nil && now.ResourceVersion != version
	}}
	switch {
	case apierrors.IsNotFound(err):
		err = classMistake(c, errors.New("it does not exist"))
	case err != nil:
		err = fmt.Errorf("cannot read %sClass %s: %w", c.names.kind, c.class, err)
	case class.Driver != cl.env.Driver.Name:
		err = classMistake(c, fmt.Errorf("it is for driver %s, and the volume is one of %s", class.Driver, cl.env.Driver.Name))
	default:
		return class, poll, nil
	}
	return nil, poll, queue.Retry(err).Poll(poll)
}

// prepare reads the Secret of a call for a content, and waits for its slot.
func (cl *caller) prepare(ctx context.Context, c *content, op driver.Op, secret *corev1.SecretReference) (*call.Call, func(), error) {
	subject := fmt.Sprint(c.volumes, c.given.handle)
	plan := call.Plan{Op: op, Tenant: c.snapshot.Namespace, Class: c.class, Subject: subject, Secret: secret, Object: c.UID}
	switch {
	case op == driver.OpDeleteSnapshot:
		plan.Purpose = call.Delete
	case c.isUnwanted():
		plan.Purpose = call.CleanUp
	}
	prepared, err := cl.env.Calls().Prepare(ctx, plan)
	cannotBeUsed := apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || errors.As(err, new(report.Adviser))
	if cannotBeUsed && plan.Purpose != call.Delete {
		return nil, nil, mistake{err}
	}
	if err != nil {
		return nil, nil, err
	}
	if err := cl.backend.Ready(); err != nil {
		return nil, nil, err
	}
	release, err := prepared.AwaitSlot(ctx)
	return prepared, release, err
}

// unnamedSnapshots returns those of a content's volume that the driver lists and no content
// names. It asks with the Secret of the create, since another could lead to another account.
func (cl *caller) unnamedSnapshots(ctx context.Context, c *content) (handles []string, listed bool) {
	if !cl.kind.canLookUp {
		return nil, false
	}
	prepared, release, err := cl.prepare(ctx, c, driver.OpSnapshot, c.secret())
	if err != nil {
		return nil, false
	}
	defer release()
	handles, err = cl.backend.SnapshotsOf(ctx, c.volumes[0], prepared.Secrets)
	isNamed := func(handle string) bool { return len(cl.kind.store().ByIndex(ofSnapshot(handle))) > 0 }
	return slices.DeleteFunc(handles, isNamed), err == nil
}

// find asks the driver for a content's snapshot by its handle.
func (cl *caller) find(ctx context.Context, c *content) (snapshot, error) {
	hasClass := c.class != "" && !cl.hasOutlivedClass(ctx, c)
	secret, changes, err := cl.lookupSecret(ctx, c, hasClass)
	if err != nil {
		return snapshot{}, err
	}
	prepared, release, err := cl.prepare(ctx, c, driver.OpSnapshot, secret)
	// Without a class, the Secret is the one for deleting, and a lookup may do without.
	if !hasClass && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err)) {
		changes = cl.env.Cluster.Secrets.Changed(secret, nil)
		prepared, release, err = cl.prepare(ctx, c, driver.OpSnapshot, nil)
	}
	if err != nil {
		return snapshot{}, queue.Retry(err).Poll(changes...)
	}
	defer release()
	found, err := cl.backend.LookUp(ctx, c.target(), prepared.Secrets)
	if err != nil {
		return snapshot{}, prepared.Failure(err).Poll(changes...)
	}
	return found, nil
}

// hasOutlivedClass is for a content that the plugin restored, which must not wait for a class that was deleted since.
func (cl *caller) hasOutlivedClass(ctx context.Context, c *content) bool {
	if !c.has(wellknown.AnnRestoredFrom) {
		return false
	}
	_, err := cl.kind.getClass(ctx, c.class)
	return apierrors.IsNotFound(err)
}

// lookupSecret also returns the poll for a change of the class that names it.
func (cl *caller) lookupSecret(ctx context.Context, c *content, hasClass bool) (*corev1.SecretReference, []queue.Poll, error) {
	if !hasClass {
		return c.secret(), nil, nil
	}
	class, classChanged, err := cl.readClass(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	secret, err := translate.LookupSecret(class.Parameters, c.names.lookupSecret, c.names.word, c.Name)
	if err != nil {
		return nil, nil, classMistake(c, err).Poll(classChanged)
	}
	return secret, []queue.Poll{classChanged}, nil
}
