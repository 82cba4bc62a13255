# The attacher's journal in format 1, with every field in use. Every release must open it: never change this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: outrigger.attacher.csi.example.com
  labels:
    csi-outrigger.io/journal: attacher
  annotations:
    csi-outrigger.io/driver: csi.example.com
data:
  format: "1"
binaryData:
  records.json.gz: H4sIAAAAAAACA4VQMVLDMBD8i2prkC+OnbhOQ08VhkKWzrYGR1IkJQQ8/junAJkhBXS3e6u9Xc0MvVMja1cFewsmYWAts04jL7k7pWCGAQO/NK/gt0fNCjahjEga0TUaeoF8LUvFq75a8Y0WktcKcNuVupFVRfIUpI0mGWcja6uCBVQuaJqfZ2blITuVJDOaBrU+bC+r7tj0xDiPFjMLAmpeAgfxJDatEK1Y72k/SE/L3gU0gyXs5fvkJD2YmUxJqvGANmXTaHi+kDvdqn3jxx0xX+tRWj1lwdlNV8KfCfizuoKIKmB2i8kFOeCDP3WTiSNbluLWA3566NrCR6XCZvi7R73/Jzfc5YbfueE+N1Cel2wZEv3wvCyfaVk95d4BAAA=
