-- The fleet follows the config of the replica that started last, so a rolling restart changes
-- it once. When that one is gone, the next to call takes its place.
--include lib/fleet/backend

local function adopt_config(given, is_starting)
  local author = redis.call('HGET', key('meta'), 'rules_by')
  if author and not is_starting and redis.call('SISMEMBER', key('replicas'), author) == 1 then
    return
  end
  redis.call('HSET', key('meta'), 'rules', given, 'rules_by', replica)
  if given ~= stored_config then
    local addresses = redis.call('ZRANGE', key('backends'), 0, -1)
    unsettle()
    for _, address in ipairs(addresses) do
      leave_pools(stats_of(address))
      forget_stats(address)
    end
    config = cjson.decode(given)
    for _, address in ipairs(addresses) do
      score_in_pools(stats_of(address))
    end
  end
end
