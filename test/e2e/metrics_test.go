package e2e_test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestMetricsHaveUpstreamsNamesAndCountWhatHappened(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish|testdriver.CapClone))
	sidecar := s.StartSidecar(harness.FastRetry("--leader-election")...)
	for _, method := range []testdriver.Method{testdriver.Create, testdriver.Delete} {
		s.Driver.Inject(testdriver.Fault{Method: method, Times: 1, Err: status.Error(codes.Internal, "out of order")})
	}
	class := s.Class("fast")
	source := s.Claim("source", class)
	pv := s.WaitBound(source)
	clone := s.Claim("clone", class, harness.CloneOf(source))
	s.WaitBound(clone)
	// Waiting for a detach is no failure.
	va := attachNow(s, pv, s.Node("n1", ""))
	s.Delete(source, clone)
	waitNormal(s, pv, wellknown.ReasonVolumeDelete, s.Name("n1"))
	s.Delete(va)
	s.ExpectClean()

	ofClass := fmt.Sprintf("class=%q", class.Name)
	call := func(method testdriver.Method, code codes.Code) string {
		return fmt.Sprintf(`driver_name=%q grpc_status_code="%s" method_name="/csi.v1.Controller/%s"`, s.DriverName, code, method)
	}
	const operations, provision, deletion = "csi_sidecar_operations_seconds", "controller_persistentvolumeclaim_provision",
		"controller_persistentvolume_delete"
	for _, m := range []struct {
		name, labels string
		want         float64
	}{
		{operations + "_count", call(testdriver.Create, codes.OK), 2},
		{operations + "_count", call(testdriver.Create, codes.Internal), 1},
		{operations + "_count", call(testdriver.Publish, codes.OK), 1},
		{operations + "_count", call(testdriver.Unpublish, codes.OK), 1},
		{operations + "_bucket", call(testdriver.Delete, codes.OK) + ` le="600"`, 2},
		{provision + "_total", ofClass + ` source=""`, 1},
		{provision + "_total", ofClass + ` source="PersistentVolumeClaim"`, 1},
		{provision + "_failed_total", ofClass, 1},
		{provision + "_duration_seconds_count", ofClass, 2},
		{deletion + "_total", ofClass, 2},
		{deletion + "_failed_total", ofClass, 1},
		{deletion + "_duration_seconds_count", ofClass, 2},
		{"leader_election_master_status", fmt.Sprintf("name=%q", wellknown.LeaseName(wellknown.RoleProvisioner, s.DriverName)), 1},
		{"leader_election_master_status", fmt.Sprintf("name=%q", wellknown.LeaseName(wellknown.RoleAttacher, s.DriverName)), 1},
		{"workqueue_depth", "", 0},
		{"outrigger_queue_failing", "", 0},
		{"outrigger_journal_open_records", "", 0},
		{"outrigger_driver_up", "", 1},
		{"outrigger_build_info", "version=", 1},
	} {
		sidecar.WaitMetric(m.name, m.want, strings.Fields(m.labels)...)
	}

	exported := func(name string, labels ...string) float64 {
		sum, found := sidecar.Metric(name, labels...)
		if !found {
			t.Errorf("%s%s is not exported", name, labels)
		}
		return sum
	}
	if created := exported("rest_client_requests_total", `code="201"`, `method="POST"`); created < 2 {
		t.Errorf("rest_client_requests_total counts %v creations, and there were two PVs", created)
	}
	exported("rest_client_request_duration_seconds_count", `verb="GET"`)
	for _, queue := range []string{"claims", "volumes", "csi-attacher-va", "csi-attacher-pv"} {
		for _, name := range strings.Fields(`depth adds_total retries_total queue_duration_seconds_count work_duration_seconds_count
			unfinished_work_seconds longest_running_processor_seconds`) {
			exported("workqueue_"+name, fmt.Sprintf("name=%q", queue))
		}
	}
	exported("leader_election_slowpath_total", "name=")
	if exported("workqueue_retries_total", `name="claims"`) < 1 || exported("process_resident_memory_bytes") < 1 {
		t.Error("the retry or the memory was not counted")
	}
	if _, found := sidecar.Metric(operations+"_count", "migrated="); found {
		t.Error("a driver that replaces no in-tree plugin has the label migrated")
	}
}
