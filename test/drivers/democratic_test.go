//go:build drivers

package drivers_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

const democraticConfig = `driver: local-hostpath
local-hostpath: {shareBasePath: %[1]q, controllerBasePath: %[1]q, dirPermissionsMode: "0777"}
`

// handleByName gives claims of one name the same directory.
const handleByName = `_private:
  csi:
    volume:
      idTemplate: "{{ parameters.[csi.storage.k8s.io/pvc/namespace] }}-{{ parameters.[csi.storage.k8s.io/pvc/name] }}"
`

// democratic is democratic-csi with node-local directories.
func democratic(byName bool) func(*harness.Scenario) realDriver {
	return func(s *harness.Scenario) realDriver {
		const howTo = "a checkout of democratic-csi/democratic-csi, after `npm install`"
		pathIn(s, "DEMOCRATIC_CSI", "node_modules", howTo)
		program := pathIn(s, "DEMOCRATIC_CSI", "bin/democratic-csi", howTo)
		chart := pathIn(s, "DEMOCRATIC_CSI_CHARTS", "stable/democratic-csi", "a checkout of democratic-csi/charts")
		needPrograms(s, "nodejs rsync", "node", "rsync")

		backend, socket := filepath.Join(s.Dir, "backend"), filepath.Join(s.Dir, "driver.sock")
		config := fmt.Sprintf(democraticConfig, backend)
		if byName {
			config += handleByName
		}
		configPath := write(s, "driver.yaml", config)
		example, err := os.ReadFile(filepath.Join(chart, "examples/local-hostpath.yaml"))
		s.Must(err)
		return realDriver{
			chart:     chart,
			values:    strings.Replace(string(example), "org.democratic-csi.local-hostpath", s.DriverName, 1),
			container: "csi-driver",
			socket:    socket,
			command: func(args []string) *exec.Cmd {
				cmd := exec.Command("node", program, "--driver-config-file="+configPath, "--server-socket="+socket)
				// A flag that is given twice would count as a list.
				cmd.Args = append(cmd.Args, withoutFlags(args, "--driver-config-file", "--server-socket")...)
				cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "CSI_NODE_ID=" + s.Name(nodeName)}
				return cmd
			},
			topologyKey:   "org.democratic-csi.topology/node",
			sharesHandles: byName,
			list: func() (names []string) {
				paths, err := filepath.Glob(backend + "/[vs]/*")
				s.Must(err)
				for _, path := range paths {
					names = append(names, filepath.Base(path))
				}
				return names
			},
			timeout: 90 * time.Second,
		}
	}
}
