package harness

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
)

// Erase removes an object from the test's etcd, finalizers and all, as the API server does
// when a delete races with the adding of a finalizer. The key is such as "volumeattachments/NAME".
func (s *Scenario) Erase(key string) {
	s.T.Helper()
	s.Must(s.TryErase(key))
}

// TryErase is Erase for a caller that must not fail the test.
func (s *Scenario) TryErase(key string) error {
	request, err := json.Marshal(map[string][]byte{"key": []byte("/registry/" + key)})
	if err != nil {
		return err
	}
	response, err := http.Post("http://"+s.Cluster.etcd+"/v3/kv/deleterange", "application/json", bytes.NewReader(request))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var reply struct{ Deleted string }
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil {
		return err
	}
	if reply.Deleted != "1" {
		return fmt.Errorf("etcd did not delete %s: %s", key, response.Status)
	}
	return nil
}
