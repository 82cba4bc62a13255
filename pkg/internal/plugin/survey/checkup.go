package survey

import (
	"context"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// CheckUp is Installation, with the admission policies and with what tells whether one is needed.
func (s *Survey) CheckUp(ctx context.Context) (*doctor.Installation, error) {
	in, err := s.Installation(ctx)
	if err != nil {
		return nil, err
	}
	read(ctx, s, diagnose.Volumes, &s.state.Volumes, s.client.CoreV1().PersistentVolumes().List, "")
	read(ctx, s, snapshotClasses, &in.SnapshotClasses, s.snapshots.VolumeSnapshotClasses().List, "")
	s.readPolicies(ctx, in)
	return in, s.err
}

func (s *Survey) readPolicies(ctx context.Context, in *doctor.Installation) {
	in.Policies = map[string][]string{}
	for _, version := range []string{"v1", "v1beta1"} {
		list := func(resource string) ([]unstructured.Unstructured, error) {
			client := s.dynamic.Resource(schema.GroupVersionResource{Group: admissionv1.GroupName, Version: version, Resource: resource})
			return List[unstructured.Unstructured](ctx, client.List, metav1.ListOptions{})
		}
		policies, err := list("mutatingadmissionpolicies")
		if apierrors.IsNotFound(err) {
			continue
		}
		s.note(doctor.Policies, err)
		bindings, err := list("mutatingadmissionpolicybindings")
		s.note(doctor.Policies, err)
		for _, policy := range policies {
			binds := func(binding unstructured.Unstructured) bool {
				name, _, _ := unstructured.NestedString(binding.Object, "spec", "policyName")
				return name == policy.GetName()
			}
			if slices.ContainsFunc(bindings, binds) {
				in.Policies[policy.GetName()] = strings.Split(policy.GetAnnotations()[wellknown.AnnPolicyControllers], ",")
			}
		}
		in.PolicyVersion = version
		return
	}
}
