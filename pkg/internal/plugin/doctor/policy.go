package doctor

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/objects"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Policies stands for MutatingAdmissionPolicies and their bindings.
const Policies diagnose.Kind = "admission policies"

// swapped returns the sidecars that a policy replaces in the new pods of a sidecar's workload.
func (in *Installation) swapped(s Sidecar) []string {
	if s.of.kind == objects.DaemonSet {
		return nil
	}
	return in.Policies[wellknown.PolicyName(s.account.Namespace, s.account.Name)]
}

func (in *Installation) willBeSwapped(s Sidecar) bool {
	return s.Sidecar == diagnose.Upstream && !s.isCombined && !s.isKept && slices.Contains(in.swapped(s), s.Roles[0])
}

// asAdmitted returns a template's sidecar as a new pod will have it.
func (in *Installation) asAdmitted(s Sidecar) Sidecar {
	if in.willBeSwapped(s) {
		s.Sidecar, s.isStandIn = diagnose.Outrigger, true
	}
	return s
}

func (c checkUp) checkPolicy() {
	if c.Unread[Policies] != "" {
		return
	}
	for _, s := range c.Sidecars {
		if c.willBeSwapped(s) {
			c.find("PolicyNotInEffect",
				fmt.Sprintf("A pod of %s runs upstream's sidecars, which the admission policy swaps only in new pods.", s.Workload),
				"If an update is rolling, let it finish. Otherwise replace the pods: "+s.of.restartCommand())
		}
		isExposed := func(name string) bool { return c.usesDeleteAfter(name) && !slices.Contains(c.swapped(s), name) }
		if s.Sidecar == diagnose.Outrigger && s.mayBeReplaced() && slices.ContainsFunc(s.Roles, isExposed) {
			c.advisePolicy(s)
		}
	}
}

func (w *workload) restartCommand() string {
	if w.kind == objects.Pod {
		return fmt.Sprintf("kubectl delete pod/%s -n %s", w.meta.Name, w.meta.Namespace)
	}
	return fmt.Sprintf("kubectl rollout restart %s/%s -n %s", strings.ToLower(w.kind), w.meta.Name, w.meta.Namespace)
}

// mayBeReplaced reports whether an installer that knows nothing of Outrigger writes a sidecar's workload.
func (s Sidecar) mayBeReplaced() bool {
	meta := s.of.meta
	if s.of.template.Labels["app.kubernetes.io/name"] == "outrigger" {
		return false
	}
	namesManager := func(label string) bool { return strings.HasSuffix(label, "managed-by") }
	isManaged := helmRelease(meta) != "" || len(meta.OwnerReferences) > 0
	return isManaged || s.isStandIn || slices.ContainsFunc(slices.Collect(maps.Keys(meta.Labels)), namesManager)
}

// usesDeleteAfter reports whether a role keeps something that upstream's would delete at once.
func (c checkUp) usesDeleteAfter(name string) bool {
	const key = wellknown.ClassDeleteAfter
	switch name {
	case wellknown.RoleProvisioner:
		ofClass := func(class storagev1.StorageClass) bool {
			return c.serves(&class) && slices.Contains(translate.OwnKeys(&class), key)
		}
		ofVolume := func(pv corev1.PersistentVolume) bool {
			hasPeriod := pv.Annotations[wellknown.AnnDeleteAfter]+pv.Annotations[wellknown.AnnClassDeleteAfter] != ""
			return hasPeriod && pv.Spec.CSI != nil && pv.Spec.CSI.Driver == c.Name
		}
		return slices.ContainsFunc(c.Classes, ofClass) || slices.ContainsFunc(c.Volumes, ofVolume)
	case wellknown.RoleSnapshotter:
		return slices.ContainsFunc(c.SnapshotClasses, func(class snapshotv1.VolumeSnapshotClass) bool {
			return class.Driver == c.Name && class.Annotations[key]+class.Parameters[key] != ""
		})
	}
	return false
}

func (c checkUp) advisePolicy(s Sidecar) {
	why := fmt.Sprintf("delete-after is in use, and no admission policy keeps Outrigger in %s. A plain `helm upgrade` or an operator "+
		"can bring upstream back, which deletes at once what should be kept.", s.Workload)
	const instead = " Keep Outrigger in every upgrade, or use the policy Retain for what must be kept."
	switch {
	case s.of.kind == objects.DaemonSet:
		c.note(why + " A policy never changes a DaemonSet." + instead)
	case c.PolicyVersion == "":
		c.note(why + " This cluster serves no such policies; Kubernetes 1.36 does." + instead)
	default:
		c.find("PolicyMissing", why, "Install the policy, which restarts nothing: "+c.policyCommand(s))
	}
}

// taggedImage also keeps what a shell would read out of a command that is to be pasted.
var taggedImage = regexp.MustCompile(`^([\w./:-]*outrigger)(?:-csi-[a-z-]+)?(:[\w.-]+)?(?:@sha256:\w+)?$`)

// mainImage returns the image that a sidecar's is, or is a stand-in of. It is "" if the name does not tell.
func (s Sidecar) mainImage() string {
	if match := taggedImage.FindStringSubmatch(s.image); match != nil && match[2] != "" {
		return match[1] + match[2]
	}
	return ""
}

// policyCommand swaps all that Outrigger does in a workload today, and all that its policy has already.
func (c checkUp) policyCommand(s Sidecar) string {
	names := roles.All().Names(func(spec role.Spec) bool {
		hasIt := func(other Sidecar) bool {
			return other.account == s.account && other.Sidecar == diagnose.Outrigger && slices.Contains(other.Roles, spec.Name)
		}
		return role.HasUpstream(spec) && (slices.ContainsFunc(c.Sidecars, hasIt) || slices.Contains(c.swapped(s), spec.Name))
	})
	steps := []string{
		fmt.Sprintf("kubectl get %s/%s -n %s -o yaml", strings.ToLower(s.of.kind), s.of.meta.Name, s.of.meta.Namespace),
		fmt.Sprintf("kubectl outrigger migrate --output=policy --driver %s --controllers=%s", c.Name, strings.Join(names, ",")),
	}
	// The images that the nodes pull today are those that they can pull.
	if image := s.mainImage(); image != "" {
		steps[1] += " --image " + image
	}
	if c.PolicyVersion != "v1" {
		steps = append(steps, fmt.Sprintf("sed 's,admissionregistration.k8s.io/v1,admissionregistration.k8s.io/%s,'", c.PolicyVersion))
	}
	return strings.Join(append(steps, "kubectl apply -f -"), " | ")
}
