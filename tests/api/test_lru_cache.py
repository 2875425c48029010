from glm_ray.api.lru_cache import LruCache


def test_the_least_recently_used_entries_make_room():
    cache = LruCache(6, lambda _, value: len(value))
    for key in "abc":
        cache.add(key, key * 2)
    cache.add("c", "another value, which takes no room")
    assert cache.get("a") == "aa"
    cache.add("d", "dd")
    assert [cache.get(key) for key in "abcd"] == ["aa", None, "cc", "dd"]
    cache.add("e", "too large")
    assert not any(map(cache.get, "abcde"))
