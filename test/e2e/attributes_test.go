package e2e_test

import (
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	storagev1beta1 "k8s.io/api/storage/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func attributesClass(s *harness.Scenario, name, driver string) *storagev1.VolumeAttributesClass {
	return &storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.Name(name)},
		DriverName: driver,
		Parameters: dict{"iops": "3000"},
	}
}

func withAttributes(class *storagev1.VolumeAttributesClass) claimEdit {
	return func(c *pvc) { c.Spec.VolumeAttributesClassName = new(class.Name) }
}

func TestAnAttributesClassSuppliesMutableParametersOnceItExists(t *testing.T) {
	harness.NeedsAttributesClasses(t)
	s := cluster.Scenario(t, offering(testdriver.CapModify))
	s.StartSidecar(neverRetry()...)
	class, gold, foreign := s.Class("fast"), attributesClass(s, "gold", s.DriverName), attributesClass(s, "foreign", "other.csi.test")
	claim := s.Claim("data", class, withAttributes(gold))
	expectRefused(s, claim, "VolumeAttributesClass", gold.Name)
	s.Create(gold, foreign)
	expectSame(s, "the mutable parameters", gold.Parameters, createRequestOf(s, claim).MutableParameters)
	expectSame(s, "the PV's attributes class", &gold.Name, s.WaitBound(claim).Spec.VolumeAttributesClassName)

	claim = s.Claim("mistaken", class, withAttributes(foreign))
	expectRefused(s, claim, foreign.Name, "other.csi.test")
}

func TestAnAttributesClassThatCannotBeAppliedIsRefused(t *testing.T) {
	harness.NeedsAttributesClasses(t)
	for words, c := range map[string]struct {
		offers testdriver.Capability
		rights harness.RBAC
	}{
		"MODIFY_VOLUME": {0, harness.OutriggerRBAC().With(harness.Rule(storagev1.GroupName, "volumeattributesclasses", "get"))},
		"forbidden":     {testdriver.CapModify, harness.OutriggerRBAC()},
	} {
		t.Run(words, func(t *testing.T) {
			s := cluster.Scenario(t, offering(c.offers))
			s.NewSidecar(harness.SidecarOptions{Account: s.Account(c.rights)}).Start()
			class, gold := s.Class("fast"), attributesClass(s, "gold", s.DriverName)
			s.Create(gold)
			expectRefused(s, s.Claim("data", class, withAttributes(gold)), words)
			s.WaitBound(s.Claim("ordinary", class))
		})
	}
}

func TestWithItsGateOffAnAttributesClassIsNotSent(t *testing.T) {
	harness.NeedsAttributesClasses(t)
	s := cluster.Scenario(t, offering(testdriver.CapModify))
	s.StartSidecar("--feature-gates=VolumeAttributesClass=false")
	gold := attributesClass(s, "gold", s.DriverName)
	s.Create(gold)
	s.Claim("data", s.Class("fast"), withAttributes(gold))
	expectSame(s, "the mutable parameters", nil, s.WaitVolumes(1)[0].MutableParameters)
}

func TestAnAttributesClassOnAClusterThatDoesNotServeV1(t *testing.T) {
	harness.NeedsBefore(t, "1.37", "VolumeAttributesClasses in v1beta1")
	t.Parallel()
	gate := []string{"--feature-gates=VolumeAttributesClass=true"}
	onlyBeta := "--runtime-config=storage.k8s.io/v1/volumeattributesclasses=false,storage.k8s.io/v1beta1=true"
	options := harness.Options{NoCollectors: true, APIServerArgs: append(gate, onlyBeta), ControllerManagerArgs: gate}
	older, err := harness.Start(t.Context(), options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(older.Stop)
	createBeta := func(s *harness.Scenario, class *storagev1.VolumeAttributesClass) {
		s.Create(&storagev1beta1.VolumeAttributesClass{
			ObjectMeta: class.ObjectMeta, DriverName: class.DriverName, Parameters: class.Parameters,
		})
	}

	t.Run("is read from v1beta1", func(t *testing.T) {
		t.Parallel()
		s := older.Scenario(t, offering(testdriver.CapModify))
		s.StartSidecar(neverRetry()...)
		class, gold, silver := s.Class("fast"), attributesClass(s, "gold", s.DriverName), attributesClass(s, "silver", s.DriverName)
		createBeta(s, gold)
		claim := s.Claim("data", class, withAttributes(gold))
		expectSame(s, "the mutable parameters", gold.Parameters, s.WaitVolumes(1)[0].MutableParameters)
		expectSame(s, "the PV's attributes class", &gold.Name, s.WaitBound(claim).Spec.VolumeAttributesClassName)

		early := s.Claim("early", class, withAttributes(silver))
		expectRefused(s, early, silver.Name, "does not exist")
		createBeta(s, silver)
		s.WaitBound(early)
	})

	t.Run("is refused until v1beta1 is served", func(t *testing.T) {
		t.Parallel()
		s := older.Scenario(t, offering(testdriver.CapModify))
		api, class, gold := s.NewProxy(), s.Class("fast"), attributesClass(s, "gold", s.DriverName)
		createBeta(s, gold)
		unserved := api.Inject(proxy.Fault{Resource: "volumeattributesclasses", Unserved: true})
		s.NewSidecar(harness.SidecarOptions{Proxy: api, Args: neverRetry()}).Start()
		claim := s.Claim("data", class, withAttributes(gold))
		expectRefused(s, claim, gold.Name, "neither storage.k8s.io/v1 nor v1beta1", "--runtime-config")
		s.WaitBound(s.Claim("ordinary", class))
		unserved.Remove()
		expectSame(s, "the mutable parameters", gold.Parameters, createRequestOf(s, claim).MutableParameters)
	})
}
