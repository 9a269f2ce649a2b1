-- The fleet follows the rules of the replica that started last, so a rolling restart changes
-- them once. When that one is gone, the next to call takes its place.
--include lib/fleet/backend

local function adopt_rules(given, is_starting)
  local author = redis.call('HGET', key('meta'), 'rules_by')
  if author and not is_starting and redis.call('SISMEMBER', key('replicas'), author) == 1 then
    return
  end
  redis.call('HSET', key('meta'), 'rules', given, 'rules_by', replica)
  if given ~= stored_rules then
    local backends = all_backends()
    unsettle()
    for _, backend in ipairs(backends) do
      leave_pools(backend)
    end
    rules, standings = cjson.decode(given), {}
    for _, backend in ipairs(backends) do
      score_in_pools(backend, load_of(backend))
    end
  end
end
