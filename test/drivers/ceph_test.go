//go:build drivers

package drivers_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/google/uuid"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

const howToGetCephCSI = "a checkout of ceph/ceph-csi, after `make cephcsi`, which writes _output/cephcsi"

// cephConfig is for one daemon of each kind on loopback, with the data in memory.
const cephConfig = `[global]
fsid = {fsid}
mon_host = [v2:{monitor}]
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
ms_bind_port_min = {firstPort}
ms_bind_port_max = 32000
keyring = {dir}/keyring
run_dir = {dir}
crash_dir = {dir}
admin_socket =
log_file =
mon_cluster_log_file = {dir}/cluster.log
mon_data = {dir}/mon
mgr_data = {dir}
mds_data = {dir}
osd_data = {dir}/osd
mon_data_avail_crit = 0
mon_allow_pool_size_one = true
paxos_propose_interval = 0.05
osd_objectstore = memstore
memstore_device_bytes = 8G
osd_class_load_list = *
osd_class_default_list = *
osd_pool_default_size = 1
osd_pool_default_pg_num = 4
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
osd_max_markdown_count = 100
mds_beacon_grace = 600
`

// ceph is a cluster from Debian's packages.
type ceph struct {
	s            *harness.Scenario
	dir, monitor string
	osd          *harness.Process
}

func startCeph(s *harness.Scenario) *ceph {
	pathIn(s, "CEPH_CSI", "_output/cephcsi", howToGetCephCSI)
	needPrograms(s, "ceph-mon ceph-mgr ceph-osd ceph-mds ceph-common", "ceph-mon", "ceph-mgr", "ceph-osd", "ceph-mds", "ceph", "rbd")
	monitor, err := harness.FreeAddress()
	s.Must(err)
	c, fsid := &ceph{s: s, dir: filepath.Join(s.Dir, "ceph"), monitor: monitor}, uuid.NewString()
	firstPort := fmt.Sprint(netip.MustParseAddrPort(monitor).Port() + 1)
	write(s, "ceph/ceph.conf", strings.NewReplacer("{fsid}", fsid, "{monitor}", monitor, "{firstPort}", firstPort, "{dir}", c.dir).
		Replace(cephConfig))
	keyring := write(s, "ceph/keyring", "")
	for _, name := range []string{"mon.", "client.admin", "mgr.a", "osd.0", "mds.a"} {
		c.run("ceph-authtool", keyring, "--gen-key", "--name", name,
			"--cap", "mon", "allow *", "--cap", "mgr", "allow *", "--cap", "osd", "allow *", "--cap", "mds", "allow *")
	}
	c.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", "[v2:"+monitor+"]", c.dir+"/monmap")
	c.run("ceph-mon", "--mkfs", "--id", "a", "--monmap", c.dir+"/monmap")
	c.daemon("ceph-mon", "a")
	c.daemon("ceph-mgr", "a")
	c.run("ceph", "osd", "create")
	s.Must(os.Mkdir(c.dir+"/osd", 0o755))
	c.run("ceph-osd", "--mkfs", "--id", "0")
	c.osd = c.daemon("ceph-osd", "0")
	return c
}

func (c *ceph) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(c.s.Ctx, program, args...)
	cmd.Env = append(os.Environ(), "CEPH_CONF="+c.dir+"/ceph.conf")
	return cmd
}

func (c *ceph) run(program string, args ...string) string {
	c.s.T.Helper()
	return c.s.Output(c.command(program, args...))
}

func (c *ceph) daemon(program, id string) *harness.Process {
	return start(c.s, program, c.command(program, "-d", "--id", id))
}

// await repeats a command until the daemon that serves it is up.
func (c *ceph) await(args ...string) {
	c.s.Until(strings.Join(args, " ")+" to work", func() bool { return c.command("ceph", args...).Run() == nil })
}

func (c *ceph) stall() (resume func()) {
	c.osd.Signal(syscall.SIGSTOP)
	return func() {
		c.osd.Signal(syscall.SIGCONT)
		c.run("ceph", "osd", "down", "0") // or its placement groups stay laggy
	}
}

// names runs a command that prints a JSON list of objects with names.
func (c *ceph) names(program string, args ...string) (names []string) {
	var entries []struct{ Name string }
	c.s.Must(json.Unmarshal([]byte(c.run(program, append(args, "--format=json")...)), &entries))
	for _, entry := range entries {
		names = append(names, entry.Name)
	}
	return names
}

// driver describes ceph-csi for one kind of storage. It has fixed paths under /etc and /tmp, so it gets its own two.
func (c *ceph) driver(kind string, parameters map[string]string) realDriver {
	s := c.s
	program := pathIn(s, "CEPH_CSI", "_output/cephcsi", howToGetCephCSI)
	write(s, "etc/ceph-csi-config/config.json", fmt.Sprintf(`[{"clusterID": "test", "monitors": ["v2:%s"]}]`, c.monitor))
	write(s, "tmp/csi/keys/.keep", "")
	s.Must(os.Symlink(program, filepath.Join(s.Dir, "cephcsi")))
	key := strings.TrimSpace(c.run("ceph-authtool", c.dir+"/keyring", "--print-key"))
	secret := s.Secret("ceph", map[string]string{"userID": "admin", "userKey": key, "adminID": "admin", "adminKey": key})
	withSecrets := func(parameters map[string]string, kinds ...string) map[string]string {
		parameters["clusterID"] = "test"
		for _, kind := range kinds {
			parameters["csi.storage.k8s.io/"+kind+"-secret-name"] = secret.Name
			parameters["csi.storage.k8s.io/"+kind+"-secret-namespace"] = secret.Namespace
		}
		return parameters
	}
	return realDriver{
		chart:     pathIn(s, "CEPH_CSI", "charts/ceph-csi-"+kind, howToGetCephCSI),
		values:    "driverName: " + s.DriverName,
		container: "csi-" + kind + "plugin",
		socket:    filepath.Join(s.Dir, "tmp/csi.sock"),
		command: func(args []string) *exec.Cmd {
			// The program is opened first, since it may lie under /tmp itself.
			const script = `exec 3<cephcsi && mount --bind etc /etc && mount --bind tmp /tmp && exec /proc/self/fd/3 "$@"`
			cmd := exec.Command("unshare", "--map-root-user", "--mount", "sh", "-c", script, "cephcsi")
			cmd.Args = append(cmd.Args, args...)
			// The chart has it lift the limit of its cgroup, which here is not its own.
			cmd.Args = append(cmd.Args, "--pidlimit=0", "--endpoint=unix:///tmp/csi.sock", "--csi-addons-endpoint=unix:///tmp/addons.sock")
			cmd.Dir, cmd.Env = s.Dir, []string{"PATH=" + os.Getenv("PATH")}
			return cmd
		},
		classParameters:    withSecrets(parameters, "provisioner", "controller-expand"),
		snapshotParameters: withSecrets(map[string]string{}, "snapshotter"),
		mistake:            func(class *storagev1.StorageClass) { class.Parameters["pool"] = "missing" },
		stall:              c.stall,
		timeout:            time.Minute,
	}
}

func startRBD(s *harness.Scenario) realDriver {
	c := startCeph(s)
	c.run("ceph", "osd", "pool", "create", "rbd")
	c.run("rbd", "pool", "init", "rbd")
	c.await("rbd", "task", "list")
	d := c.driver("rbd", map[string]string{"pool": "rbd", "imageFeatures": "layering"})
	d.list = func() []string { return strings.Fields(c.run("rbd", "list")) }
	return d
}

func startCephFS(s *harness.Scenario) realDriver {
	c := startCeph(s)
	c.daemon("ceph-mds", "a")
	c.run("ceph", "osd", "pool", "create", "metadata")
	c.run("ceph", "osd", "pool", "create", "data")
	c.run("ceph", "fs", "new", "fs", "metadata", "data")
	c.await("fs", "subvolumegroup", "create", "fs", "csi")
	d := c.driver("cephfs", map[string]string{"fsName": "fs"})
	// A subvolume stays in this list for as long as it has a snapshot.
	d.list = func() []string { return c.names("ceph", "fs", "subvolume", "ls", "fs", "csi") }
	return d
}
