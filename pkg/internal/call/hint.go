package call

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// inputs names what a user can mend of one kind of call.
type inputs struct {
	// request is where its request comes from, and secret where its Secret is named.
	request, secret string
	// needed is what must exist in the backend.
	needed string
}

func inputsOf(op driver.Op) inputs {
	onPV := func(key string) string { return "the PV's annotations " + key + " and -namespace" }
	switch op {
	case driver.OpCreate:
		return inputs{"the StorageClass, the size and the access modes", "the StorageClass", "what the StorageClass or the data source names"}
	case driver.OpDelete:
		return inputs{"the PV's handle", onPV(wellknown.AnnDeletionSecretName), "the volume"}
	case driver.OpPublish, driver.OpUnpublish:
		return inputs{"the PV's access modes and mount options", "controllerPublishSecretRef, in a new PV", "the volume and the node"}
	case driver.OpExpand:
		return inputs{"the claim's size", "the PV's controllerExpandSecretRef", "the volume"}
	case driver.OpModify:
		return inputs{"the VolumeAttributesClass", onPV(wellknown.AnnModifySecretName), "the volume"}
	case driver.OpSnapshot:
		return inputs{"the snapshot's class", "the snapshot's class", "the volume or the snapshot"}
	default:
		return inputs{"the content's handle", "the content's annotations deletion-secret-name and -namespace", "the snapshot"}
	}
}

// Drivers give Internal, Unknown and InvalidArgument for these causes too, so their words count beside the code.
var (
	aboutCredentials = regexp.MustCompile(`(?i)secret|credential|unauthori[sz]ed|authenticat|permission denied|access denied`)
	aboutAbsence     = regexp.MustCompile(`(?i)not found|does not exist|no such`)
)

// hintFor says what to do about a call's error, or returns "" if the error's own advice is all that is known.
func hintFor(plan Plan, err error) string {
	answer, wasSent := errors.AsType[*driver.Error](err)
	if !wasSent || answer.Unanswered {
		return ""
	}
	of := inputsOf(plan.Op)
	isDenied := answer.Code == codes.Unauthenticated || answer.Code == codes.PermissionDenied || aboutCredentials.MatchString(answer.Message)
	switch {
	case isDenied && plan.Secret == nil:
		return "The call had no Secret. If the driver needs one, name it in " + of.secret + "; otherwise check the driver's own credentials"
	case isDenied:
		return fmt.Sprintf("Check the credentials in Secret %s/%s, and their rights in the backend", plan.Secret.Namespace, plan.Secret.Name)
	case answer.Code == codes.Aborted:
		return "If this does not end, check the driver's log and " + of.request +
			": some drivers also answer so for a bad parameter, a quota or a refused permission"
	case answer.Code == codes.ResourceExhausted:
		return "Free some capacity or raise the limit in the backend"
	case answer.Code == codes.NotFound || aboutAbsence.MatchString(answer.Message):
		return "Check in the backend that " + of.needed + " can be found"
	case answer.Code == codes.InvalidArgument || answer.Code == codes.OutOfRange || answer.Code == codes.Unimplemented:
		return cmp.Or(plan.IfInvalid, "Compare "+of.request+" with what the driver supports")
	case answer.Code == codes.AlreadyExists && plan.Op == driver.OpCreate:
		return "If the driver never finds that volume, delete the claim and make it again, which gives it another name"
	default:
		return ""
	}
}
