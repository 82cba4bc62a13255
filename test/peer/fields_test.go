//go:build peer

package peer_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// fields holds each leaf of some objects under its path, such as "plain: new PV.spec.csi.fsType".
type fields map[string]string

func (f fields) addMessage(s *harness.Scenario, path string, message proto.Message) {
	s.T.Helper()
	data, err := protojson.Marshal(message)
	s.Must(err)
	f.addJSON(s, path, data)
}

func (f fields) addObject(s *harness.Scenario, path string, object harness.Object) {
	s.T.Helper()
	data, err := json.Marshal(object)
	s.Must(err)
	f.addJSON(s, path, data)
}

func (f fields) addJSON(s *harness.Scenario, path string, data []byte) {
	s.T.Helper()
	var value any
	s.Must(json.Unmarshal(data, &value))
	f.add(path, value)
}

func (f fields) add(path string, value any) {
	// What the API server stamps on each object.
	stamps := []string{".metadata.uid", ".resourceVersion", ".creationTimestamp", ".managedFields", ".lastPhaseTransitionTime", "Error.time"}
	if slices.ContainsFunc(stamps, func(stamp string) bool { return strings.HasSuffix(path, stamp) }) {
		return
	}
	switch value := value.(type) {
	case map[string]any:
		if len(value) == 0 {
			f[path] = "{}"
		}
		for key, child := range value {
			f.add(path+"."+key, child)
		}
	case []any:
		for i, child := range value {
			// The order of these two means nothing, and upstream's order of expressions is random.
			switch {
			case strings.HasSuffix(path, ".finalizers"):
				f[fmt.Sprint(path, ".", child)] = "present"
			case strings.HasSuffix(path, ".matchExpressions"):
				f.add(fmt.Sprint(path, ".", child.(map[string]any)["key"]), child)
			default:
				f.add(fmt.Sprintf("%s[%d]", path, i), child)
			}
		}
	default:
		f[path] = fmt.Sprintf("%q", fmt.Sprint(value))
	}
}
