// Package harness runs the built sidecar against a real etcd, kube-apiserver and
// kube-controller-manager on loopback. A test package shares one control plane:
//
//	var cluster = harness.Share(harness.Options{})
//
//	func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }
//
//	func TestAFailedCreateIsRetried(t *testing.T) {
//		s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapPublish}) // runs in parallel
//		s.StartSidecar(harness.FastRetry()...)
//		fault := s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Err: status.Error(codes.Internal, "boom")})
//		claim := s.Claim("data", s.Class("fast"))
//		s.WaitEvent(claim, "ProvisioningFailed", "boom")
//		fault.Remove()
//		pv := s.WaitBound(claim)
//		va := s.Attachment(pv, s.Node("n1", "zone-a"))
//		s.WaitAttached(va)
//		s.Delete(va, claim)
//		s.ExpectClean()
//	}
//
// Each [Scenario] has its own driver, namespace, node names and topology keys. Its methods
// fail the test themselves, so call them on the test's goroutine; in a fault's hook use only
// Scenario.Client, the driver, the proxy and a sidecar's Kill, Pause and Resume.
//
// No kubelet runs, and no scheduler unless a scenario starts one. So a test selects a node with [OnNode], and either
// makes attachments itself or puts a pod on a [Managed] node.
//
// A program that is not a test calls [Start] for a control plane and [Run] for a [T].
package harness
