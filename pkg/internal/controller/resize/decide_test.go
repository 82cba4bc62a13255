package resize

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func boundClaim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{}
	claim.Spec.VolumeName, claim.Status.Phase = "pv", corev1.ClaimBound
	return claim
}

func TestTheSizeToExpandTo(t *testing.T) {
	const (
		inProgress     = corev1.PersistentVolumeClaimControllerResizeInProgress
		infeasible     = corev1.PersistentVolumeClaimControllerResizeInfeasible
		nodePending    = corev1.PersistentVolumeClaimNodeResizePending
		nodeInProgress = corev1.PersistentVolumeClaimNodeResizeInProgress
		nodeInfeasible = corev1.PersistentVolumeClaimNodeResizeInfeasible
	)
	// The request is always 5. An empty want means no call.
	for name, tc := range map[string]struct {
		state                                       corev1.ClaimResourceStatus
		allocated, pv, want                         string
		failed, nodeOnly, noRecovery, awaitsTheNode bool
		attached                                    bool
	}{
		"a first expansion":                        {pv: "1", want: "5"},
		"an old allocated size":                    {allocated: "2", pv: "9", want: "5"},
		"a node step of an older resizer":          {pv: "5", awaitsTheNode: true},
		"a call in doubt":                          {state: inProgress, allocated: "9", pv: "1", want: "9"},
		"a call that failed":                       {state: inProgress, allocated: "9", pv: "1", failed: true, want: "5"},
		"a call that reached the PV":               {state: inProgress, allocated: "9", pv: "9", failed: true, want: "9"},
		"an infeasible size":                       {state: infeasible, allocated: "9", pv: "1", want: "5"},
		"an infeasible size that the PV has":       {state: infeasible, allocated: "9", pv: "9", want: "9"},
		"the node has the turn":                    {state: nodePending, allocated: "5", pv: "5"},
		"the node finishes a smaller size":         {state: nodeInProgress, allocated: "3", pv: "3"},
		"and is left to begin it":                  {state: nodePending, allocated: "3", pv: "3", attached: true},
		"unless no node has the volume":            {state: nodePending, allocated: "3", pv: "3", want: "5"},
		"a refused size after one that the PV has": {state: infeasible, allocated: "9", pv: "6", want: "6"},
		"the node waits for a PV that shrank":      {state: nodePending, allocated: "3", pv: "1", want: "3"},
		"the node refuses":                         {state: nodeInfeasible, allocated: "9", pv: "9", want: "9"},
		"the node refuses, and is alone":           {state: nodeInfeasible, allocated: "9", pv: "9", nodeOnly: true, want: "5"},
		"without recovery":                         {state: inProgress, allocated: "9", pv: "1", noRecovery: true, want: "5"},
		"without recovery, the node's turn":        {pv: "5", noRecovery: true, awaitsTheNode: true},
		"without recovery, a larger request":       {pv: "3", noRecovery: true, awaitsTheNode: true, want: "5"},
	} {
		claim := boundClaim()
		claim.Spec.Resources.Requests = withStorage(nil, resource.MustParse("5"))
		setState(claim, tc.state)
		if tc.allocated != "" {
			claim.Status.AllocatedResources = withStorage(nil, resource.MustParse(tc.allocated))
		}
		if tc.awaitsTheNode {
			setCondition(claim, condition{Type: corev1.PersistentVolumeClaimFileSystemResizePending})
		}
		target, expand := decideSize(claim,
			growth{pvSize: resource.MustParse(tc.pv), recovery: !tc.noRecovery, onNodeOnly: tc.nodeOnly, failed: tc.failed, attached: tc.attached})
		if expand != (tc.want != "") || expand && target.String() != tc.want {
			t.Errorf("%s: got %s and %t, want %q", name, &target, expand, tc.want)
		}
	}
}

func TestWhatAClassNeeds(t *testing.T) {
	const (
		pending    = corev1.PersistentVolumeClaimModifyVolumePending
		inProgress = corev1.PersistentVolumeClaimModifyVolumeInProgress
		infeasible = corev1.PersistentVolumeClaimModifyVolumeInfeasible
	)
	for name, tc := range map[string]struct {
		wanted, current string
		status          corev1.PersistentVolumeClaimModifyVolumeStatus
		marked, failed  bool
		want            change
	}{
		"no class":                      {want: changeNone},
		"the class that it has":         {wanted: "a", current: "a", want: changeNone},
		"another class":                 {wanted: "b", current: "a", want: changeStart},
		"a missing class":               {wanted: "b", status: pending, want: changeStart},
		"a rollback":                    {wanted: "a", current: "a", status: infeasible, want: changeStart},
		"a call in doubt":               {wanted: "c", status: inProgress, want: changeRepeat},
		"a call that failed":            {wanted: "c", status: inProgress, failed: true, want: changeStart},
		"withdrawn after a failure":     {status: inProgress, failed: true, want: changeRepeat},
		"withdrawn after a refusal":     {status: infeasible, marked: true, want: changeCancel},
		"canceled by another resizer":   {status: infeasible, want: changeCancel},
		"withdrawn while it is missing": {status: pending, want: changeCancel},
	} {
		claim := boundClaim()
		claim.Spec.VolumeAttributesClassName, claim.Status.CurrentVolumeAttributesClassName = &tc.wanted, &tc.current
		if tc.status != "" {
			setModifyStatus(claim, tc.status)
		}
		if tc.marked {
			setModifying(claim, "%s", "")
		}
		if got := decideClass(claim, tc.failed); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

func TestWhichClaimsShowACallWithoutAResult(t *testing.T) {
	const (
		resizing   = corev1.PersistentVolumeClaimResizing
		failed     = corev1.PersistentVolumeClaimControllerResizeError
		inProgress = corev1.PersistentVolumeClaimControllerResizeInProgress
		infeasible = corev1.PersistentVolumeClaimControllerResizeInfeasible
	)
	for name, tc := range map[string]struct {
		state      corev1.ClaimResourceStatus
		conditions []conditionType
		change     corev1.PersistentVolumeClaimModifyVolumeStatus
		want       bool
	}{
		"nothing has begun":            {},
		"an expansion":                 {state: inProgress, conditions: []conditionType{resizing}, want: true},
		"an expansion after a failure": {state: inProgress, conditions: []conditionType{resizing, failed}, want: true},
		"one without recovery":         {conditions: []conditionType{resizing}, want: true},
		"an infeasible size":           {state: infeasible, conditions: []conditionType{resizing, failed}},
		"its next try, in doubt":       {state: infeasible, conditions: []conditionType{resizing}, want: true},
		"the node has the turn":        {state: corev1.PersistentVolumeClaimNodeResizePending, conditions: []conditionType{resizing}},
		"a change":                     {change: corev1.PersistentVolumeClaimModifyVolumeInProgress, want: true},
		"a missing class":              {change: corev1.PersistentVolumeClaimModifyVolumePending},
		"an infeasible class":          {change: corev1.PersistentVolumeClaimModifyVolumeInfeasible},
	} {
		claim := boundClaim()
		setState(claim, tc.state)
		for _, kind := range tc.conditions {
			setCondition(claim, condition{Type: kind})
		}
		if tc.change != "" {
			setModifyStatus(claim, tc.change)
		}
		if got := showsCall(claim); got != tc.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
