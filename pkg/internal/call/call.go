// Package call is what every role does around one call to the driver:
//
//  1. Caller.Prepare reads its Secret.
//  2. Call.AwaitSlot waits for room under the limits. The role makes its last checks, and calls in Call.Send.
//  3. OutcomeOf says what the result proves, and Call.Failure is what the reconciler returns for an error.
//  4. Late remembers a call that got no answer, so that its opposite can wait for it.
//  5. Patience ends the repeats of a call that nobody waits for.
package call

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// Caller prepares one role's calls.
type Caller struct {
	Driver  *driver.Driver
	Secrets *cluster.Secrets
}

// Purpose decides what becomes of a call whose Secret is gone. A Secret often goes with its namespace, before what needs it.
type Purpose int

const (
	// Provide makes or changes something that a user waits for. It waits for its Secret.
	Provide Purpose = iota
	// CleanUp undoes something, or finds what there is to undo. It can do with the Secret as it was last read.
	CleanUp
	// Delete is CleanUp for the deletion of Plan.Object. It is also made without the Secret, since the driver may need none.
	Delete
)

// Plan describes a call.
type Plan struct {
	Op driver.Op
	// Tenant is a namespace. Tenants take turns at the slots.
	Tenant string
	// Class is the StorageClass or the snapshot class. Each has an adaptive limit of its own.
	Class string
	// Subject is the volume or the node that could be to blame for a refusal, and Place is that for a lack of room, if it is another.
	Subject, Place string
	// IfInvalid, if set, is the hint for a request that the driver rejects as it is.
	IfInvalid string
	// Secret may be nil.
	Secret  *corev1.SecretReference
	Purpose Purpose
	Object  types.UID
}

// Call is ready to be sent.
type Call struct {
	// Secrets goes into the request.
	Secrets map[string]string

	caller Caller
	plan   Plan
	slot   driver.Slot
	// missing is why a deletion goes without its Secret.
	missing error
}

// Prepare reads a call's Secret. Its error wakes the key when the Secret can be read.
func (c Caller) Prepare(ctx context.Context, plan Plan) (*Call, error) {
	secrets, err := c.readSecret(ctx, plan)
	isGone := apierrors.IsNotFound(err) || apierrors.IsForbidden(err)
	if err == nil || isGone && plan.Purpose == Delete {
		return &Call{Secrets: secrets, caller: c, plan: plan, missing: err}, nil
	}
	failure := queue.Retry(err).Poll(c.Secrets.Changed(plan.Secret, nil)...)
	if apierrors.IsNotFound(err) {
		failure = failure.WithHint("Create that Secret; the work resumes as soon as it is there")
	}
	return nil, failure
}

func (c Caller) readSecret(ctx context.Context, plan Plan) (map[string]string, error) {
	switch plan.Purpose {
	case CleanUp:
		return c.Secrets.ForCleanup(ctx, plan.Secret)
	case Delete:
		return c.Secrets.ForDeletion(ctx, plan.Secret, plan.Object)
	default:
		return c.Secrets.Get(ctx, plan.Secret)
	}
}

// AwaitSlot waits until the call may start. That can take long, so the last checks come after it.
func (c *Call) AwaitSlot(ctx context.Context) (release func(), err error) {
	c.slot, err = c.caller.Driver.AwaitSlot(ctx, c.plan.Op, c.plan.Class, c.plan.Tenant)
	return c.slot.Release, err
}

// Send makes the call, and tells the limits how it went.
func (c *Call) Send(call func() error) error {
	return c.slot.Measure(call, func(err error) string {
		if driver.CodeOf(err) == codes.ResourceExhausted {
			return cmp.Or(c.plan.Place, c.plan.Subject)
		}
		return c.plan.Subject
	})
}

// PrepareInSlot is Prepare and then AwaitSlot, for a call that has nothing to check between the two.
func (c Caller) PrepareInSlot(ctx context.Context, plan Plan) (prepared *Call, release func(), err error) {
	if prepared, err = c.Prepare(ctx, plan); err != nil {
		return nil, nil, err
	}
	release, err = prepared.AwaitSlot(ctx)
	return prepared, release, err
}

// abortedPatience is how long Aborted is taken at its word. It should mean that the driver
// is still at work, but some drivers give it for any error.
const abortedPatience = 30 * time.Second

// Failure is what a reconciler returns for the call's error. A change of the Secret retries the key at once.
func (c *Call) Failure(err error) *queue.Requeue {
	if c.missing != nil {
		err = fmt.Errorf("%w (called without credentials: %s)", err, c.missing.Error())
	}
	failure := queue.Retry(err).WithHint(hintFor(c.plan, err)).Poll(c.caller.Secrets.Changed(c.plan.Secret, c.Secrets)...)
	switch code := driver.CodeOf(err); {
	case code == codes.Aborted:
		return failure.ShowAs(queue.Busy).FailAfter(abortedPatience)
	case mayBeOutage(c.plan.Op, code):
		return failure.WakeOn(queue.TopicBackend)
	default:
		return failure
	}
}

// mayBeOutage reports whether another call's success would be a sign that this one can succeed too.
func mayBeOutage(op driver.Op, code codes.Code) bool {
	switch code {
	case codes.Unavailable, codes.DeadlineExceeded:
		return true
	case codes.Internal, codes.Unknown:
		return op != driver.OpPublish // drivers also give these two for a full node
	default:
		return false
	}
}

// Outcome is what a failed call proves about the backend.
type Outcome int

const (
	// NotSent: the call never left this process.
	NotSent Outcome = iota
	// InDoubt: the call may have worked, or the driver may still be at work.
	InDoubt
	// Refused: the driver turned the request down before doing anything.
	Refused
	// Unproven: the call is over, and may have left something behind.
	Unproven
)

// OutcomeOf classifies the error of a call.
func OutcomeOf(err error) Outcome {
	switch driver.CodeOf(err) {
	case codes.OK:
		return NotSent
	case codes.DeadlineExceeded, codes.Canceled, codes.Unavailable, codes.Aborted:
		return InDoubt
	case codes.InvalidArgument, codes.OutOfRange, codes.ResourceExhausted, codes.NotFound:
		return Refused
	default:
		return Unproven
	}
}
