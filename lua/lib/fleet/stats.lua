-- The part of a backend's record that every request needs, read at most once in a script.
--include lib/fleet/pool

local COUNTS = {
  inflight = 8, holding = 9, peak = 10, excess = 11, usual_load = 12, written = 14, capacity = 15,
}
local standings = {}

local function standing_of(address)
  if not standings[address] then
    local found = redis.call('HMGET', key('backend', address),
      'incarnation', 'url', 'role', 'state', 'models', 'group', 'weight', 'inflight', 'holding',
      'peak', 'excess', 'usual_load', 'cache', 'written', 'capacity')
    local backend = {
      address = address, incarnation = found[1], url = found[2], role = found[3], state = found[4],
      models = found[5], group = found[6], cache = found[13],
    }
    for field, index in pairs(COUNTS) do
      backend[field] = tonumber(found[index]) or 0
    end
    backend.weight, backend.pools = tonumber(found[7]), every_pool_of(backend)
    standings[address] = backend
  end
  return standings[address]
end
