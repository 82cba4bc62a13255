package harness

import (
	"bytes"
	"encoding/json"
	"net/http"
)

// Erase removes an object from the test's etcd, finalizers and all, as the API server does
// when a delete races with the adding of a finalizer. The key is such as "volumeattachments/NAME".
func (s *Scenario) Erase(key string) {
	s.T.Helper()
	request, err := json.Marshal(map[string][]byte{"key": []byte("/registry/" + key)})
	s.Must(err)
	response, err := http.Post("http://"+s.Cluster.etcd+"/v3/kv/deleterange", "application/json", bytes.NewReader(request))
	s.Must(err)
	defer response.Body.Close()
	var reply struct{ Deleted string }
	s.Must(json.NewDecoder(response.Body).Decode(&reply))
	if reply.Deleted != "1" {
		s.T.Fatalf("etcd did not delete %s: %s", key, response.Status)
	}
}
