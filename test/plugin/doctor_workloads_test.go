package plugin_test

import (
	"fmt"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// csiDriver creates one, and returns its name.
func (s scenario) csiDriver(name string, annotations map[string]string) string {
	driver := &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: annotations}}
	s.Create(driver)
	s.T.Cleanup(func() { s.Delete(driver) })
	return name
}

const podOfTwoDrivers = `apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shares}
spec:
  selector: {matchLabels: {app: shares}}
  template:
    metadata: {labels: {app: shares}}
    spec:
      serviceAccountName: %s
      containers:
      - {name: nfs, image: example.com/shares:1, args: [--drivername=%s, --endpoint=unix:///csi/nfs.sock]}
      - {name: nfs-provisioner, image: example.com/csi-provisioner:v5.3.0, args: [--csi-address=/csi/nfs.sock]}
      - {name: smb, image: example.com/shares:1, args: [--drivername=%s, --endpoint=unix:///csi/smb.sock]}
      - {name: smb-provisioner, image: example.com/csi-provisioner:v5.3.0, args: [--csi-address=/csi/smb.sock]}
`

func TestDoctorTellsApartTwoDriversInOnePod(t *testing.T) {
	s := newScenario(t)
	nfs, smb := s.csiDriver("nfs."+s.DriverName, nil), s.csiDriver("smb."+s.DriverName, nil)
	s.Kubectl("apply", "-f", s.write("old.yaml", fmt.Sprintf(podOfTwoDrivers, s.Account(harness.UpstreamRBAC()), nfs, smb)))
	s.Must(s.run("doctor", nfs).check(fine, "nfs-provisioner upstream", "Nothing is wrong"))
	s.Must(s.run("doctor", smb).check(fine, "smb-provisioner upstream", "Nothing is wrong"))
	s.expectNoWords(s.run("doctor", nfs), "smb-provisioner")
}

const unelectedController = `apiVersion: apps/v1
kind: Deployment
metadata: {name: controller, annotations: {meta.helm.sh/release-name: disks, meta.helm.sh/release-namespace: %[1]s}}
spec:
  replicas: %[2]d
  selector: {matchLabels: {app: controller}}
  template:
    metadata: {labels: {app: controller}}
    spec:
      containers:
      - {name: driver, image: example.com/%[1]s:1}
      - {name: csi-provisioner, image: example.com/csi-provisioner:v5.3.0}
`

const registeringNodePlugin = `apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node}
spec:
  selector: {matchLabels: {app: node}}
  template:
    metadata: {labels: {app: node}}
    spec:
      containers:
      - {name: driver, image: example.com/%s:1}
      - name: registrar
        image: example.com/csi-node-driver-registrar:v2.14.0
        args: [--kubelet-registration-path=/var/lib/kubelet/plugins/%s/csi.sock]
`

func TestDoctorFindsAControllerWithNoLeaseAndNoPod(t *testing.T) {
	t.Parallel()
	for _, sign := range []string{"its Helm release", "its node plugin"} {
		t.Run(sign, func(t *testing.T) {
			s := newScenario(t)
			s.csiDriver("other."+s.DriverName, nil)
			if sign == "its Helm release" {
				s.csiDriver(s.DriverName, map[string]string{"meta.helm.sh/release-name": "disks", "meta.helm.sh/release-namespace": s.Namespace})
			} else {
				s.Class("fast")
				s.Kubectl("apply", "-f", s.write("node.yaml", fmt.Sprintf(registeringNodePlugin, s.Namespace, s.DriverName)))
			}
			s.Kubectl("apply", "-f", s.write("controller.yaml", fmt.Sprintf(unelectedController, s.Namespace, 0)))
			found := "Deployment/controller in " + s.Namespace
			s.Must(s.run("doctor", s.DriverName).check(fine, found+" csi-provisioner upstream", found+" has no pod"))
			s.Kubectl("scale", "deployment/controller", "--replicas=2")
			s.expectFindings("NoElection")
		})
	}
}

func TestDoctorDoesNotCallADriverWellWhoseControllerItCannotTell(t *testing.T) {
	s := newScenario(t)
	s.csiDriver("other."+s.DriverName, nil)
	s.Class("fast")
	s.Kubectl("apply", "-f", s.write("controller.yaml", fmt.Sprintf(unelectedController, s.Namespace, 2)))
	r := s.run("doctor", s.DriverName)
	s.Must(r.check(fine, "No pod was recognised", "Deployment/controller in "+s.Namespace))
	if strings.Contains(r.stdout, "Nothing is wrong") {
		t.Errorf("it said:\n%s", r.stdout)
	}
}
