package plugin_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

func TestExplainSaysThatTheDataOfADeletedPVInUseIsIntact(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	claim := s.Claim("live", s.Class("plain"))
	pv := s.WaitBound(claim)
	s.Pod("live", s.Node("n1", ""), claim)
	s.Delete(pv)
	for _, target := range []string{"pvc/live", "pod/live", "pv/" + pv.Name} {
		r := s.says("explain "+target, stuck)
		s.Must(r.check(stuck, "data is intact", "kubectl outrigger restore pv/"+pv.Name))
		if strings.Contains(r.stdout, "Delete pvc") {
			t.Errorf("deleting the claim is advised:\n%s", r.stdout)
		}
	}
}

func TestExplainAndStatusSayThatTheAuditMissesADisk(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList})
	class := s.Class("fast")
	claim := s.Claim("data", class)
	pv := s.WaitBound(claim)
	s.WaitBound(s.Claim("healthy", class))
	s.Driver.Drop(handleOf(pv))
	warning := s.WaitEvent(claim, wellknown.ReasonVolumeMissing)

	rights := harness.RBAC{Namespace: []rbacv1.PolicyRule{harness.Rule("", "pods persistentvolumeclaims events", "get list")}}
	s.Must(s.run("explain", "pvc/data", "--as="+s.User(s.Account(rights))).check(stuck, "has not listed volume "+handleOf(pv)))

	t.Log("The audit's report outlasts the events.")
	s.Delete(&warning, new(s.WaitEvent(pv, wellknown.ReasonVolumeMissing)))
	s.says("explain pvc/data", stuck, "has not listed volume "+handleOf(pv))
	s.says("explain pv/"+pv.Name, stuck, "has not listed volume "+handleOf(pv))
	s.says("status "+s.DriverName, stuck, "pvc/data in "+s.Namespace+" MissingInBackend")
	s.says("explain pvc/healthy", fine, "is fine")
}

func TestExplainKnowsANodeLocalVolumeWhoseNodeIsGone(t *testing.T) {
	s := newScenario(t)
	node, class := s.Node("n1", ""), s.Class("local")
	s.PV("local", func(pv *corev1.PersistentVolume) {
		here := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Name}}
		terms := []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{here}}}
		pv.Spec.StorageClassName = class.Name
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
	})
	s.WaitBound(s.Claim("data", class))
	s.says("explain pvc/data", fine, "is fine")
	s.DeleteNode(node)
	s.Must(s.run("explain", "pvc/data").check(stuck, "is on node "+node.Name, "no longer in the cluster"))
	s.Must(s.run("status", s.DriverName).check(stuck, "NodeLost"))
}

const twoWorkloads = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: app, image: app}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {storageClassName: absent, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers: [{name: app, image: app}]
      volumes: [{name: files, persistentVolumeClaim: {claimName: files}}]
`

func TestExplainTakesAStatefulSetOrADeployment(t *testing.T) {
	s := scenario{withWorkloads.Scenario(t, harness.Setup{})}
	s.Kubectl("apply", "-f", s.file("workloads.yaml", twoWorkloads))
	s.Must(s.run("explain", "statefulset/none").check(failed, "there is no statefulset/none"))
	s.says("explain sts/db", stuck, "statefulset/db in "+s.Namespace+" is stuck", "/db-1 Pending",
		`pvc/data-db-0: The StorageClass "absent" does not exist`, `pvc/data-db-1: The StorageClass "absent" does not exist`)
	s.says("explain deployment.apps/web -A", stuck, "claim files does not exist")
	s.Kubectl("scale", "statefulset/db", "--replicas=0")
	s.says("explain statefulsets db", fine, "0 of 0 pods")
}
