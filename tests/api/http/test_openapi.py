"""The manual leaves the fields' meanings to /docs."""

from mmserve.api.fields.sampling import SamplingFields


def test_the_fields_are_described(guarded):
    schemas = guarded.http.get("/openapi.json").json()["components"]["schemas"]
    for name in "ChatRequest", "SamplingParams":
        fields = schemas[name]["properties"]
        assert all(fields[field].get("description") for field in SamplingFields.model_fields)
    assert (
        "`views`" in schemas["TokenizeRequest"]["properties"]["return_image_regions"]["description"]
    )
